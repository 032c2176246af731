<xml>
  <u_bike_repair><sys_id>r2</sys_id><u_paid>true</u_paid><u_price>12.00</u_price></u_bike_repair>
  <u_bike_repair><sys_id>r3</sys_id><u_booked>04/05/2026 10:00:00</u_booked></u_bike_repair>
</xml>

<?xml version="1.0" encoding="UTF-8"?>
<u_bike_repair>
  <element name="sys_id" internal_type="GUID" max_length="32"/>
  <element name="u_fault" internal_type="string" max_length="160"/>
  <element name="u_paid" internal_type="boolean" max_length="40"/>
  <element name="u_spokes" internal_type="integer" max_length="40"/>
  <element name="u_price" internal_type="decimal" max_length="15"/>
  <element name="u_booked" internal_type="glide_date_time" max_length="40"/>
  <element name="u_labour" internal_type="glide_duration" max_length="40"/>
  <element name="u_mechanic" internal_type="reference" max_length="32" reference_table="sys_user"/>
  <element name="u_parts" internal_type="glide_list" max_length="1024"/>
</u_bike_repair>

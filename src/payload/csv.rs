//! `$CSV_to_JSON`: rows become an array of objects. Cells stay text, so nothing is guessed.

use ::csv::{ReaderBuilder, StringRecord};
use foldhash::HashSet;

use super::{decode_text, json};

/// Long headers repeat in every object, so the result can be far larger than the input.
const MAX_OUTPUT_BYTES: usize = 256 << 20;

/// Without `columns`, the first row names them.
pub(super) fn to_json(payload: &[u8], separator: u8, columns: Option<&[String]>) -> Result<Vec<u8>, String> {
    let text = decode_text(payload)?;
    let mut reader =
        ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let mut header: Option<Vec<String>> = None;
    let mut out = b"[".to_vec();
    let mut row = StringRecord::new();
    while reader.read_record(&mut row).map_err(|error| error.to_string())? {
        let start = row.position().map_or(0, |position| position.byte() as usize);
        let source = &text[start..reader.position().byte() as usize];
        let misfit = |cause: String| {
            let first = start + source.len() - source.trim_start_matches(['\r', '\n']).len();
            format!("line {}: {cause}", text[..first].matches('\n').count() + 1)
        };

        if row.iter().all(|cell| cell.trim().is_empty()) {
            continue;
        }
        let quoting = check_quotes(source, separator).map_err(|cause| misfit(cause.into()));
        match &header {
            None if is_separator_line(source, separator).map_err(misfit)? => {}
            None => match columns {
                None => header = Some(read_header(&row, source, separator).map_err(misfit)?),
                Some(columns) => {
                    header = Some(columns.into());
                    if !is_header(columns, &row) {
                        quoting.clone().and_then(|()| write_row(&mut out, columns, &row, separator).map_err(misfit))?;
                    }
                }
            },
            Some(names) => {
                quoting.clone().and_then(|()| write_row(&mut out, names, &row, separator).map_err(misfit))?
            }
        }
        quoting?;
    }
    match (header, columns) {
        (None, _) => return Err("it is empty".into()),
        (_, None) if out.len() == 1 => {
            return Err(
                "it has a header and no rows; if that line is data, name the columns in `parameters.columns`".into()
            );
        }
        _ if out.len() == 1 => return Err("it has a header and no rows".into()),
        _ => {}
    }
    out.push(b']');
    Ok(out)
}

/// The reader is lenient with a cell that opens with a quote and does not end with one, and would merge or cut rows.
fn check_quotes(row: &str, separator: u8) -> Result<(), &'static str> {
    let (mut rest, separator) = (row.trim_matches(['\r', '\n']), char::from(separator));
    loop {
        if rest.starts_with('"') {
            while let Some(inside) = rest.strip_prefix('"') {
                rest = inside.split_once('"').ok_or("a quote is never closed")?.1;
            }
            if !rest.is_empty() && !rest.starts_with(separator) {
                return Err("a quoted cell goes on after its closing quote; write a quote inside it as two");
            }
        }
        let Some((_, next)) = rest.split_once(separator) else { return Ok(()) };
        rest = next;
    }
}

/// Whether this is a spreadsheet's `sep=` line, which must name `separator`.
fn is_separator_line(source: &str, separator: u8) -> Result<bool, String> {
    let named = source.trim_matches(['\r', '\n', ' ', '"']).strip_prefix("sep=");
    match named.and_then(|named| named.parse::<char>().ok()) {
        Some(named) if named != char::from(separator) => {
            Err(format!("it is separated by {named:?}; set `parameters.separator` to that"))
        }
        named => Ok(named.is_some()),
    }
}

fn read_header(row: &StringRecord, source: &str, separator: u8) -> Result<Vec<String>, String> {
    let names: Vec<String> = row.iter().map(|name| name.trim().to_owned()).collect();
    let unquoted: String = source.split('"').step_by(2).collect();
    let separates = |c: &char| {
        *c != char::from(separator) && unquoted.contains(*c) && (names.len() == 1 || matches!(c, ';' | '\t'))
    };
    if let Some(other) = [';', '\t', '|', ','].into_iter().find(separates) {
        return Err(format!("the header is separated by {other:?}; set `parameters.separator` to that"));
    }
    let mut seen = HashSet::default();
    match names.iter().find(|name| !name.is_empty() && !seen.insert(name.as_str())) {
        Some(name) => Err(format!("the header names `{name}` twice")),
        None => Ok(names),
    }
}

fn is_header(names: &[String], row: &StringRecord) -> bool {
    row.len() >= names.len() && names.iter().zip(row).all(|(name, cell)| name == cell.trim())
}

fn write_row(out: &mut Vec<u8>, names: &[String], row: &StringRecord, separator: u8) -> Result<(), String> {
    let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    if row.len() < named || row.iter().skip(names.len()).any(|cell| !cell.trim().is_empty()) {
        return Err(format!(
            "it has {} cells but the header has {}; the first row or `parameters.columns` must name every column, and a cell that holds {:?} needs quotes",
            row.len(),
            names.len(),
            char::from(separator)
        ));
    }
    if names.len() > 1 && is_header(names, row) {
        return Err("it repeats the header; send each table as a message of its own".into());
    }
    out.extend_from_slice(if out.len() > 1 { b",{" } else { b"{" });
    for (column, (name, cell)) in names.iter().zip(row).enumerate() {
        if !name.is_empty() {
            json::write(out, name);
            out.push(b':');
            json::write(out, cell);
            out.push(b',');
        } else if !cell.trim().is_empty() {
            return Err(format!("column {} has a value but no name; the first row must be the header", column + 1));
        }
    }
    out.pop();
    out.push(b'}');
    if out.len() > MAX_OUTPUT_BYTES {
        return Err(format!("the result is larger than {} MiB", MAX_OUTPUT_BYTES >> 20));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_as_spreadsheets_save_it_reads_like_a_clean_one() {
        let clean = to_json("id,city\n007,\"Köln, DE\"\n".as_bytes(), b',', None).unwrap();
        assert_eq!(String::from_utf8_lossy(&clean), r#"[{"id":"007","city":"Köln, DE"}]"#);
        let saved = "\u{feff}sep=,\r\n,,\r\n id , city ,\r\n\r\n007,\"Köln, DE\",\r\n,,\r\n";
        assert_eq!(to_json(saved.as_bytes(), b',', None).unwrap(), clean);
        let utf16: Vec<u8> = "\u{feff}id\tcity\r\n007\tKöln, DE".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(to_json(&utf16, b'\t', None).unwrap(), clean);
    }

    #[test]
    fn named_columns_make_the_first_row_data_unless_it_is_their_header() {
        let columns = ["id".into(), "city".into()];
        for csv in ["007,Bonn", "\u{feff}sep=,\r\nid, city\r\n007,Bonn\r\n"] {
            assert_eq!(to_json(csv.as_bytes(), b',', Some(&columns)).unwrap(), br#"[{"id":"007","city":"Bonn"}]"#);
        }
        assert!(to_json(b"id,city\n", b',', Some(&columns)).unwrap_err().contains("no rows"));
        assert!(to_json(b"007,Bonn", b',', None).unwrap_err().contains("`parameters.columns`"));
    }

    #[test]
    fn rows_that_do_not_fit_name_the_line_and_the_cause() {
        let cases: [(&[u8], &str); 11] = [
            (b"\"sep=;\"\na;b\n1;2", "line 1: it is separated by ';'"),
            (b"a,b\n1,\"x\n2,\"y\n", "line 2: a quoted cell goes on"),
            (b"a,b\n1,\"cut", "never closed"),
            (b"a;b, c\n1;2,5", "separated by ';'"),
            (b"a;b\n1;2", "line 1: the header is separated by ';'"),
            (b"Report\na,b\n1,2", "line 2: it has 2 cells but the header has 1"),
            (b"Report,\na,b\n1,2", "line 2: column 2 has a value but no name"),
            (b"a,b\r\n1,2\r\n3\r\n", "line 3: it has 1 cells"),
            (b"a,a\n1,2", "names `a` twice"),
            (b"a,b\n1,\"2\n3,4\n", "line 2: a quote is never closed"),
            (b"a,b\n1,K\xf6ln", "line 2 is not UTF-8"),
        ];
        for (csv, cause) in cases {
            let error = to_json(csv, b',', None).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}

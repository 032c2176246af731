//! Reads Java's regular expression dialect into the linear-time engine's syntax tree.

use std::iter::Peekable;
use std::str::Chars;

use regex_syntax::hir::Hir;

const HORIZONTAL_SPACE: &str = r" \t\x{A0}\x{1680}\x{180E}\x{2000}-\x{200A}\x{202F}\x{205F}\x{3000}";
const VERTICAL_SPACE: &str = r"\n\x0B\f\r\x{85}\x{2028}\x{2029}";
const POSIX_CLASSES: [&str; 13] = [
    "Lower", "Upper", "ASCII", "Alpha", "Digit", "Alnum", "Punct", "Graph", "Print", "Blank", "Cntrl", "XDigit",
    "Space",
];

type Input<'a> = Peekable<Chars<'a>>;

pub(super) fn parse(java: &str) -> Result<Hir, String> {
    let mut parser = regex_syntax::ParserBuilder::new().dot_matches_new_line(true).nest_limit(64).octal(true).build();
    parser.parse(&translate(java)?).map_err(|error| {
        let cause = match &error {
            regex_syntax::Error::Parse(error) => error.kind().to_string(),
            regex_syntax::Error::Translate(error) => error.kind().to_string(),
            other => other.to_string(),
        };
        format!("`{java}` is not a regular expression: {cause}")
    })
}

fn unsupported<T>(what: &str) -> Result<T, String> {
    Err(format!("{what} cannot be matched in linear time; rewrite the expression without them"))
}

fn translate(java: &str) -> Result<String, String> {
    let mut out = String::new();
    let mut input = java.chars().peekable();
    let mut class_depth = 0;
    while let Some(c) = input.next() {
        match c {
            '\\' => escape(&mut input, &mut out)?,
            '[' => {
                class_depth += 1;
                out.push('[');
                out.extend(input.next_if_eq(&'^'));
                // Java has no `[:alpha:]`: there the colon is a plain member, as is a leading bracket.
                if let Some(first) = input.next_if(|c| matches!(c, ':' | ']')) {
                    out.extend(['\\', first]);
                }
            }
            ']' if class_depth > 0 => {
                class_depth -= 1;
                out.push(']');
            }
            '~' if class_depth > 0 => out.push_str(r"\~"),
            '-' if class_depth > 0 && out.ends_with('-') => out.push_str(r"\-"),
            _ if class_depth > 0 => out.push(c),
            '(' if input.next_if_eq(&'?').is_some() => group(&mut input, &mut out)?,
            '*' | '+' | '?' | '}' if input.peek() == Some(&'+') => return unsupported("possessive quantifiers"),
            _ => out.push(c),
        }
    }
    Ok(out)
}

/// Continues after `(?`.
fn group(input: &mut Input, out: &mut String) -> Result<(), String> {
    let named = input.next_if_eq(&'<').is_some();
    match input.peek() {
        Some('=' | '!') => return unsupported("look-around assertions"),
        Some('>') if !named => return unsupported("atomic groups"),
        _ => out.push_str(if named { "(?<" } else { "(?" }),
    }
    while let Some(flag) = input.next_if(|c| !named && (c.is_ascii_alphabetic() || *c == '-')) {
        if matches!(flag, 'U' | 'd' | 'c') {
            return Err(format!("the flag `{flag}` is not supported; remove it"));
        }
        out.push(flag);
    }
    Ok(())
}

/// Continues after a backslash.
fn escape(input: &mut Input, out: &mut String) -> Result<(), String> {
    let c = input.next().ok_or("the expression ends in a backslash; write `\\\\` to match one")?;
    let negation = if c.is_ascii_uppercase() { "^" } else { "" };
    match c {
        'Q' => {
            while let Some(quoted) = input.next() {
                if quoted == '\\' && input.next_if_eq(&'E').is_some() {
                    break;
                }
                out.push_str(&format!(r"\x{{{:X}}}", u32::from(quoted)));
            }
        }
        'd' | 'D' => out.push_str(&format!("[{negation}0-9]")),
        'w' | 'W' => out.push_str(&format!("[{negation}0-9A-Za-z_]")),
        's' | 'S' => out.push_str(&format!(r"[{negation}\x20\t\n\x0B\f\r]")),
        'h' | 'H' => out.push_str(&format!("[{negation}{HORIZONTAL_SPACE}]")),
        'v' | 'V' => out.push_str(&format!("[{negation}{VERTICAL_SPACE}]")),
        'R' => out.push_str(&format!(r"(?:\r\n|[{VERTICAL_SPACE}])")),
        'b' | 'B' => out.push_str(&format!(r"(?-u:\{c})")),
        'Z' => out.push_str(r"\z"),
        'e' => out.push_str(r"\x1B"),
        '0' => {
            let digits: String = (0..3).map_while(|_| input.next_if(|c| c.is_digit(8))).collect();
            out.push_str(&format!(r"\{digits:0>3}"));
        }
        '1'..='9' | 'k' => return unsupported("back-references"),
        'p' | 'P' if input.next_if_eq(&'{').is_some() => {
            let name: String = input.by_ref().take_while(|c| *c != '}').collect();
            if POSIX_CLASSES.contains(&name.as_str()) {
                out.push_str(&format!("[{negation}[:{}:]]", name.to_lowercase()));
            } else {
                out.push_str(&format!(r"\{c}{{{name}}}"));
            }
        }
        'x' if input.next_if_eq(&'{').is_some() => {
            let digits: String = input.by_ref().take_while(|c| *c != '}').collect();
            out.push_str(&format!(r"\x{{{digits}}}"));
        }
        _ if c.is_ascii_alphabetic() => out.extend(['\\', c]),
        _ => out.push_str(&format!(r"\x{{{:X}}}", u32::from(c))),
    }
    Ok(())
}

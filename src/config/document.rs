//! One file as JSON, with the environment's values put in and the place of every part remembered.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, ast, parse_to_ast};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::payload::decode_text;

const MAX_DEPTH: usize = 32;
/// Keys whose values take nothing from the environment.
const VERBATIM: [&str; 3] = ["diffusionTopicSelector", "topicMappingFunction", "description"];
/// Keys whose values are branches, which may really be named like `$SYS`. They take only the form with braces.
const BRANCHES: [&str; 4] = ["triggerTopicBranch", "sourceTopicBranch", "read", "write"];

/// It never quotes the file, whose lines may hold secrets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Diagnostic {
    pub file: String,
    pub line: usize,
    pub column: usize,
    /// The JSON path, such as `services[0].config`.
    pub path: String,
    pub message: String,
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.path.is_empty() { "" } else { ": " };
        write!(f, "{}:{}:{}: {}{separator}{}", self.file, self.line, self.column, self.path, self.message)
    }
}

#[derive(Default)]
pub(super) struct Findings {
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
    pub faults: Vec<Diagnostic>,
}

impl Findings {
    pub fn error(&mut self, place: &Place, message: impl Into<String>) {
        let origin =
            place.file.variables.get(&place.path).map(|names| format!(" (this comes from {names} in the environment)"));
        self.errors.push(place.diagnostic(message.into() + origin.as_deref().unwrap_or_default()));
    }

    pub fn warn(&mut self, place: &Place, message: impl Into<String>) {
        self.warnings.push(place.diagnostic(message.into()));
    }

    pub fn fault(&mut self, place: &Place, message: String) {
        self.faults.push(place.diagnostic(message));
    }

    pub fn accept<T>(&mut self, place: &Place, outcome: Result<T, impl ToString>) -> Option<T> {
        outcome.map_err(|error| self.error(place, error.to_string())).ok()
    }

    /// Warns of each of the vendor's keys that is present and means nothing here.
    pub fn without_effect(&mut self, place: &Place, keys: &[(&str, bool)]) {
        for (key, _) in keys.iter().filter(|(_, present)| *present) {
            self.warn(&place.at(key), format!("`{key}` has no effect in topic-relay, and can be removed"));
        }
    }
}

#[derive(Default)]
struct File {
    name: PathBuf,
    /// The line and column of each JSON path.
    places: HashMap<String, (usize, usize)>,
    /// For each value that the environment has a part in, its variables in words.
    variables: HashMap<String, String>,
}

#[derive(Clone)]
pub(super) struct Place {
    file: Arc<File>,
    path: String,
}

fn join(path: &str, key: &str) -> String {
    if path.is_empty() { key.into() } else { format!("{path}.{key}") }
}

impl Place {
    pub fn of_file(name: &Path) -> Self {
        Self { file: Arc::new(File { name: name.into(), ..File::default() }), path: String::new() }
    }

    /// `keys` may be several, joined by dots.
    pub fn at(&self, keys: &str) -> Self {
        Self { file: self.file.clone(), path: join(&self.path, keys) }
    }

    pub fn index(&self, index: usize) -> Self {
        Self { file: self.file.clone(), path: format!("{}[{index}]", self.path) }
    }

    /// A path as written in this file, which is relative to the file's folder.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let joined = self.file.name.parent().unwrap_or(Path::new("")).join(path);
        std::path::absolute(&joined).unwrap_or(joined)
    }

    /// A part that the file lacks is reported where its nearest parent is.
    fn diagnostic(&self, message: String) -> Diagnostic {
        let parents = self.path.rmatch_indices(['.', '[']).map(|(end, _)| &self.path[..end]);
        let known = std::iter::once(&*self.path).chain(parents).chain([""]).find_map(|path| self.file.places.get(path));
        let (line, column) = known.copied().unwrap_or((1, 1));
        Diagnostic { file: self.file.name.display().to_string(), line, column, path: self.path.clone(), message }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Diagnostic { file, line, column, .. } = self.diagnostic(String::new());
        write!(f, "{file}:{line}:{column}")
    }
}

pub(super) fn parse(name: &Path, bytes: &[u8], findings: &mut Findings) -> Option<(Value, Place)> {
    let text = findings.accept(&Place::of_file(name), decode_text(bytes))?.replace("\r\n", "\n").replace('\r', "\n");
    let mut reader = Reader { text: &text, cursor: (0, 1, 1), ..Reader::default() };
    let options = ParseOptions {
        allow_missing_commas: false,
        allow_loose_object_property_names: false,
        ..ParseOptions::default()
    };
    let value = match parse_to_ast(&text, &CollectOptions::default(), &options).map(|parsed| parsed.value) {
        Ok(Some(root)) => Some(reader.read(&root, root.start(), String::new(), 0, false)),
        Ok(None) => reader.fail("", "the file is empty; write a configuration, or `[]` for none".into()),
        Err(error) => {
            let start = error.range().start;
            let curly = text.get(start..).is_some_and(|rest| rest.starts_with(['“', '”', '‘', '’']));
            let remedy = if curly {
                "use straight quotes (\"), not curly ones"
            } else {
                "check the quotes, commas and brackets here; a `\\` is written `\\\\`"
            };
            reader.mark("", start);
            reader.fail("", format!("this is not JSON: {}; {remedy}", error.kind().to_string().to_lowercase()))
        }
    };
    let file = Arc::new(File { name: name.into(), places: reader.places, variables: reader.variables });
    for (path, message) in reader.errors {
        findings.error(&Place { file: file.clone(), path }, message);
    }
    Some((value?, Place { file, path: String::new() }))
}

#[derive(Default)]
struct Reader<'a> {
    text: &'a str,
    /// The offset, line and column of the last place. Places come in order, so the text is walked once.
    cursor: (usize, usize, usize),
    places: HashMap<String, (usize, usize)>,
    variables: HashMap<String, String>,
    errors: Vec<(String, String)>,
}

impl Reader<'_> {
    fn mark(&mut self, path: &str, offset: usize) -> bool {
        let (from, line, column) = self.cursor;
        let step = |(line, column), c| if c == '\n' { (line + 1, 1) } else { (line, column + 1) };
        let (line, column) = self.text.get(from..offset).unwrap_or_default().chars().fold((line, column), step);
        self.cursor = (offset, line, column);
        self.places.insert(path.into(), (line, column)).is_none()
    }

    fn fail<T>(&mut self, path: &str, message: String) -> Option<T> {
        self.errors.push((path.into(), message));
        None
    }

    fn read(&mut self, node: &ast::Value, start: usize, path: String, depth: usize, verbatim: bool) -> Value {
        self.mark(&path, start);
        match node {
            _ if depth > MAX_DEPTH => {
                self.fail(&path, format!("this is nested deeper than {MAX_DEPTH} levels")).unwrap_or_default()
            }
            ast::Value::StringLit(text) if verbatim || (is_branch(&path) && !text.value.contains("${")) => {
                text.value.as_ref().into()
            }
            ast::Value::StringLit(text) => {
                let mut used = Vec::new();
                match substitute(&text.value, &mut used) {
                    Ok(text) => {
                        self.variables.extend((!used.is_empty()).then(|| (path, used.join(" and "))));
                        text.into()
                    }
                    Err(cause) => self.fail(&path, cause).unwrap_or(UNSET.into()),
                }
            }
            ast::Value::NumberLit(number) => serde_json::from_str(number.value).unwrap_or_else(|_| number.value.into()),
            ast::Value::BooleanLit(flag) => flag.value.into(),
            ast::Value::NullKeyword(_) if path.ends_with("onDemandPublication") => self
                .fail(
                    &path,
                    "an empty value would stream the whole selector from the start; fill it in, or remove the key"
                        .into(),
                )
                .unwrap_or_default(),
            ast::Value::NullKeyword(_) => Value::Null,
            ast::Value::Array(array) => {
                let items = array.elements.iter().enumerate();
                items
                    .map(|(i, item)| self.read(item, item.start(), format!("{path}[{i}]"), depth + 1, verbatim))
                    .collect()
            }
            ast::Value::Object(object) => {
                let mut members = Map::new();
                for property in &object.properties {
                    let key = property.name.as_str();
                    let verbatim = VERBATIM.contains(&key) || (key == "name" && path.contains("payloadConverters"));
                    let value =
                        self.read(&property.value, property.name.start(), join(&path, key), depth + 1, verbatim);
                    if members.insert(key.into(), value).is_some() {
                        self.fail::<()>(&join(&path, key), format!("`{key}` is given twice; remove one"));
                    }
                }
                members.into()
            }
        }
    }
}

fn is_branch(path: &str) -> bool {
    path.rsplit('.').next().and_then(|key| key.split('[').next()).is_some_and(|key| BRANCHES.contains(&key))
}

/// Stands for a value whose variable is not set. That error is reported already, and hides any other at its place.
const UNSET: &str = "unset";

/// Adds the variables that it reads to `used`.
fn substitute(text: &str, used: &mut Vec<String>) -> Result<String, String> {
    let is_name = |name: &str| {
        !name.is_empty()
            && !name.starts_with(|c: char| c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let mut look_up = |name: &str, default: Option<&str>| {
        let value = std::env::var(name).ok().filter(|value| default.is_none() || !value.is_empty());
        used.extend(value.is_some().then(|| format!("`{name}`")));
        value.or(default.map(String::from)).ok_or_else(|| {
            format!("the environment variable `{name}` is not set; set it, or write `${{{name}:-default}}`")
        })
    };
    if let Some(name) = text.strip_prefix('$').filter(|name| is_name(name)) {
        return look_up(name, None);
    }
    let (mut out, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        out.push_str(before);
        let variable = after.split_once('}').map(|(inside, tail)| {
            (inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default))), tail)
        });
        let is_plain = |default: Option<&str>| default.is_none_or(|default| !default.contains("${"));
        rest = match variable.filter(|((name, default), _)| is_name(name) && is_plain(*default)) {
            Some(((name, default), tail)) => {
                out.push_str(&look_up(name, default)?);
                tail
            }
            // Left as it is, a placeholder would become the working password.
            None if after.get(..1).is_some_and(is_name) => {
                return Err(
                    "this is no form of variable that is known here; write `${NAME}` or `${NAME:-default}`".into()
                );
            }
            None => {
                out.push_str("${");
                after
            }
        };
    }
    Ok(out + rest)
}

//! XML as a tree of elements. DTDs are refused, and with them every entity but the predefined ones.

use std::borrow::Cow;

use quick_xml::escape::resolve_predefined_entity;
use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

const MAX_DEPTH: usize = 32;

pub(super) struct Element<'a> {
    tag: BytesStart<'a>,
    pub text: Cow<'a, str>,
    pub children: Vec<Element<'a>>,
    /// The element as written, tags included.
    pub source: &'a str,
}

impl Element<'_> {
    pub fn name(&self) -> &str {
        self.tag.local_name().into_inner()
    }

    pub fn attribute(&self, name: &str) -> Result<Option<String>, String> {
        let found = self.tag.try_get_attribute(name).map_err(|error| error.to_string())?;
        let value = found.map(|found| found.normalized_value(XmlVersion::Explicit1_0).map(Cow::into_owned));
        value.transpose().map_err(|error| error.to_string())
    }
}

pub(super) fn parse(text: &str) -> Result<Element<'_>, String> {
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    read_root(&mut reader, text).map_err(|cause| {
        let before = text.as_bytes().iter().take(reader.buffer_position() as usize);
        format!("line {}: {cause}", before.filter(|byte| **byte == b'\n').count() + 1)
    })
}

fn read_root<'a>(reader: &mut Reader<&'a [u8]>, text: &'a str) -> Result<Element<'a>, String> {
    let mut open: Vec<(usize, Element)> = Vec::new();
    let mut root = None;
    loop {
        let start = reader.buffer_position() as usize;
        let piece = match reader.read_event().map_err(|error| error.to_string())? {
            Event::Start(_) if root.is_some() => return Err("there is a second root element".into()),
            Event::Start(_) if open.len() == MAX_DEPTH => {
                return Err(format!("it is nested deeper than {MAX_DEPTH} levels"));
            }
            Event::Start(tag) => {
                open.push((start, Element { tag, text: Cow::Borrowed(""), children: Vec::new(), source: "" }));
                continue;
            }
            Event::End(_) => {
                let (start, mut element) = open.pop().ok_or("an end tag has no start")?;
                element.source = text.get(start..reader.buffer_position() as usize).unwrap_or_default();
                match open.last_mut() {
                    Some((_, parent)) => parent.children.push(element),
                    None => root = Some(element),
                }
                continue;
            }
            Event::Text(text) => text.xml10_content(),
            Event::CData(data) => data.xml10_content(),
            Event::GeneralRef(entity) => match entity.resolve_char_ref().map_err(|error| error.to_string())? {
                Some(c) => c.to_string().into(),
                None => {
                    let name = entity.xml10_content();
                    resolve_predefined_entity(&name).ok_or_else(|| format!("the entity `&{name};` is unknown"))?.into()
                }
            },
            Event::DocType(_) => return Err("a DTD (`<!DOCTYPE`) is not allowed".into()),
            Event::Eof => {
                let unclosed = open.last().map(|(_, element)| format!("`<{}>` is never closed", element.name()));
                return root.ok_or(unclosed.unwrap_or("there is no XML element".into()));
            }
            _ => continue,
        };
        match open.last_mut() {
            Some((_, element)) if element.text.is_empty() => element.text = piece,
            Some((_, element)) => element.text.to_mut().push_str(&piece),
            None if piece.trim().is_empty() => {}
            None => return Err("there is text outside the root element".into()),
        }
    }
}

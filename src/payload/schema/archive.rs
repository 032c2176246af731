//! Carries schemas to a site without access to the instance, as a ZIP.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use super::cache::{FOLDER_SUFFIX, read_bounded};
use super::{Cache, Table, TableId};

const MAX_ENTRIES: usize = 50_000;
const MAX_TOTAL_BYTES: usize = 256 << 20;

pub fn export(cache: &Cache, tables: &[TableId], path: &Path) -> Result<(), String> {
    let files = tables.iter().map(|id| cache.load(id).and_then(|_| cache.read(id)));
    let files: Vec<Vec<u8>> = files.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
    let write = || -> zip::result::ZipResult<()> {
        let mut zip = ZipWriter::new(File::create(path)?);
        for (id, bytes) in tables.iter().zip(&files) {
            zip.start_file(
                format!("{}{FOLDER_SUFFIX}/{}.xml", id.instance(), id.table()),
                SimpleFileOptions::default(),
            )?;
            zip.write_all(bytes)?;
        }
        zip.finish().map(drop)
    };
    write().map_err(|error| format!("cannot write {}: {error}", path.display()))
}

/// Saves nothing unless every schema is good. Entry names never become paths: a table is named by its root element,
/// and its instance by the schema folder it is in, else by `instance` or `fallback`. With `instance`, others are left out.
pub fn import(
    cache: &Cache,
    path: &Path,
    instance: Option<&str>,
    fallback: Option<&str>,
) -> Result<Vec<TableId>, String> {
    let schemas =
        read(path, instance, fallback).map_err(|cause| format!("{}: {cause}; nothing was imported", path.display()))?;
    schemas
        .into_iter()
        .map(|(id, bytes)| cache.save(&id, &bytes).map(|()| id).map_err(|error| error.to_string()))
        .collect()
}

fn read(path: &Path, instance: Option<&str>, fallback: Option<&str>) -> Result<BTreeMap<TableId, Vec<u8>>, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let mut zip = ZipArchive::new(file).map_err(|error| error.to_string())?;
    if zip.len() > MAX_ENTRIES {
        return Err(format!("it has more than {MAX_ENTRIES} entries"));
    }
    let too_large = || format!("it unpacks to more than the limit of {} MiB", MAX_TOTAL_BYTES >> 20);
    // The declared sizes refuse an honest bomb at once, and the count below a lying one.
    if zip.decompressed_size() > Some(MAX_TOTAL_BYTES as u128) {
        return Err(too_large());
    }
    let mut schemas = BTreeMap::new();
    let mut total = 0;
    for index in 0..zip.len() {
        let entry = zip.by_index(index).map_err(|error| error.to_string())?;
        let name = String::from_utf8_lossy(entry.name_raw()).replace('\\', "/");
        // macOS adds `._NAME.xml` beside each file.
        if !name.to_lowercase().ends_with(".xml") || name.rsplit('/').next().is_some_and(|file| file.starts_with("._"))
        {
            continue;
        }
        let folder = name.split('/').find_map(|folder| folder.strip_suffix(FOLDER_SUFFIX));
        if folder.zip(instance).is_some_and(|(folder, only)| folder != only) {
            continue;
        }
        let in_entry = |cause: String| format!("entry `{}`: {cause}", name.escape_debug());
        let bytes = read_bounded(entry).map_err(|error| in_entry(error.to_string()))?;
        total += bytes.len();
        if total > MAX_TOTAL_BYTES {
            return Err(too_large());
        }
        let table = Table::parse(&bytes).map_err(in_entry)?;
        let instance = folder.or(instance).or(fallback);
        let instance =
            instance.ok_or_else(|| in_entry("it is in no instance's folder, so name one with --instance".into()))?;
        let id = TableId::new(instance, &table.name).map_err(in_entry)?;
        if schemas.get(&id).is_some_and(|earlier| *earlier != bytes) {
            return Err(in_entry(format!("it is a second, different schema for `{id}`")));
        }
        schemas.insert(id, bytes);
    }
    let whose = instance.map(|only| format!(" for `{only}`")).unwrap_or_default();
    if schemas.is_empty() { Err(format!("it holds no `.xml` file{whose}")) } else { Ok(schemas) }
}

//! One queue on disk: a log in numbered segment files, of which only the last is written to.
//!
//! Space comes back as the oldest segment is deleted, which needs no free space. A deletion is an entry in a later
//! segment than its record, so segments must go oldest first. Records that hold up the oldest are copied to the end.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tracing::error;

use super::frame::{self, Entry};
use super::{Catalog, Change, Header};

/// A segment is a 32nd of the queue, and others may waste a sixth of it. Together that is under a fifth.
const SEGMENTS: u64 = 32;
const WASTE: u64 = 6;
const MIN_SEGMENT_BYTES: u64 = 16 << 10;
const MAX_SEGMENT_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy)]
struct Place {
    segment: u64,
    offset: u64,
    length: u64,
}

#[derive(Default)]
struct Segment {
    bytes: u64,
    /// Those of the records that are neither deleted nor replaced.
    live: u64,
    /// Its end may not be a frame's, so nothing may follow.
    is_sealed: bool,
}

pub(super) struct Log {
    /// `None` if it was lost to damage.
    pub name: Option<String>,
    pub catalog: Catalog,
    directory: PathBuf,
    id: u64,
    places: BTreeMap<u64, Place>,
    segments: BTreeMap<u64, Segment>,
}

/// The queue's id and the segment's number, from a file's name.
pub(super) fn identify(file: &str) -> Option<(u64, u64)> {
    let (id, number) = file.strip_suffix(".log")?.split_once('-')?;
    Some((u64::from_str_radix(id, 16).ok()?, number.parse().ok()?))
}

impl Log {
    pub fn new(directory: &Path, id: u64) -> Self {
        let (catalog, places, segments) = Default::default();
        Self { name: None, catalog, directory: directory.into(), id, places, segments }
    }

    fn path(&self, segment: u64) -> PathBuf {
        self.directory.join(format!("{:016x}-{segment:08}.log", self.id))
    }

    /// Takes in the whole frames of the next segment.
    pub fn load(&mut self, segment: u64) -> io::Result<()> {
        let path = self.path(segment);
        let bytes = fs::read(&path)?;
        if self.segments.last_key_value().is_some_and(|(last, _)| last + 1 < segment) {
            error!("{} is damaged: a file before {} is missing", self.directory.display(), path.display());
        }
        self.segments.insert(segment, Segment { bytes: bytes.len() as u64, ..Segment::default() });
        let (mut whole, mut kept) = (0, 0);
        for (offset, frame) in frame::scan(&bytes) {
            let Entry { queue, floor, delete, put } = frame.entry;
            whole += frame.length;
            self.name = queue.or(self.name.take());
            self.delete(&delete, floor);
            if let Some(header) = put {
                kept += header.count;
                self.insert(header, Place { segment, offset, length: frame.length as u64 });
            }
        }
        if whole < bytes.len() || bytes.is_empty() {
            self.segments.entry(segment).or_default().is_sealed = true;
            self.report_damage(&path, &bytes, kept);
        }
        release_cache(&path);
        Ok(())
    }

    /// A second name keeps the file for inspection at no cost, and shows that it has been reported.
    fn report_damage(&self, path: &Path, bytes: &[u8], kept: u32) {
        let wreck = self.directory.with_extension(format!("damaged-{:08x}", crc32fast::hash(bytes)));
        let copy = match fs::hard_link(path, &wreck) {
            Ok(()) => format!(", and the file is also kept as {}", wreck.display()),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return,
            Err(_) => String::new(),
        };
        let path = path.display();
        error!("{path} is damaged, or was cut short by a crash; its {kept} messages that are whole are kept{copy}");
    }

    fn delete(&mut self, keys: &[u64], floor: u64) {
        self.catalog.floor = floor;
        for key in keys {
            self.catalog.records.remove(key);
            self.vacate(*key);
        }
    }

    fn vacate(&mut self, key: u64) {
        if let Some(place) = self.places.remove(&key) {
            self.segments.entry(place.segment).or_default().live -= place.length;
        }
    }

    fn insert(&mut self, header: Header, place: Place) {
        self.vacate(header.key);
        self.segments.entry(place.segment).or_default().live += place.length;
        self.places.insert(header.key, place);
        self.catalog.records.insert(header.key, header);
    }

    /// `None` if there is no such record, or it has been damaged.
    pub fn read(&self, key: u64) -> io::Result<Option<Bytes>> {
        let Some(place) = self.places.get(&key) else { return Ok(None) };
        let (path, mut bytes) = (self.path(place.segment), Vec::with_capacity(place.length as usize));
        match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            file => {
                let mut file = file?;
                file.seek(SeekFrom::Start(place.offset))?;
                file.take(place.length).read_to_end(&mut bytes)?;
            }
        }
        let bytes = Bytes::from(bytes);
        let body = frame::decode(&bytes, place.offset).map(|frame| bytes.slice_ref(frame.body));
        if body.is_none() {
            error!("{} is damaged: a record fails its checksum", path.display());
        }
        Ok(body)
    }

    pub fn commit(&mut self, Change { put, delete, floor }: Change) -> io::Result<()> {
        // What is finished with goes first, which makes room on a disk that is full.
        self.delete(&delete, floor);
        self.delete_dead_segments(self.segments.values().last().is_some_and(|last| last.bytes < MIN_SEGMENT_BYTES));
        self.append(delete, put)?;
        for _ in 0..self.segments.len() {
            self.delete_dead_segments(true);
            // The change is safe already. Without room to compact, the next one tries again.
            if !self.is_wasteful() || self.move_oldest().is_err() {
                break;
            }
        }
        self.delete_dead_segments(true);
        Ok(())
    }

    pub fn erase(&mut self) {
        self.delete(&self.places.keys().copied().collect::<Vec<_>>(), 0);
        self.delete_dead_segments(false);
    }

    fn delete_dead_segments(&mut self, keeps_last: bool) {
        while let Some((&number, oldest)) = self.segments.first_key_value()
            && oldest.live == 0
            && self.segments.len() > usize::from(keeps_last)
        {
            match fs::remove_file(self.path(number)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return,
                _ => self.segments.remove(&number),
            };
        }
    }

    fn live_bytes(&self) -> u64 {
        self.segments.values().map(|segment| segment.live).sum()
    }

    /// A queue that is read in order wastes only the start of its oldest segment, which will soon go by itself.
    fn is_wasteful(&self) -> bool {
        let mut wastes = self.segments.values().map(|segment| segment.bytes - segment.live);
        let (in_oldest, in_others, live) = (wastes.next().unwrap_or(0), wastes.sum::<u64>(), self.live_bytes());
        in_others > live / WASTE + MIN_SEGMENT_BYTES || in_oldest > live + MIN_SEGMENT_BYTES
    }

    fn move_oldest(&mut self) -> io::Result<()> {
        let Some(mut oldest) = self.segments.first_entry() else { return Ok(()) };
        oldest.get_mut().is_sealed = true;
        let segment = *oldest.key();
        let bytes = fs::read(self.path(segment))?;
        let is_live =
            |key, offset| self.places.get(&key).is_some_and(|at| (at.segment, at.offset) == (segment, offset));
        let live = frame::scan(&bytes).filter_map(|(offset, frame)| {
            Some((frame.entry.put.filter(|header| is_live(header.key, offset))?, frame.body))
        });
        self.append(Vec::new(), live.collect())
    }

    /// If that fails, the files are put back as they were.
    fn append(&mut self, delete: Vec<u64>, put: Vec<(Header, impl AsRef<[u8]>)>) -> io::Result<()> {
        let (segment, offset) = match self.segments.last_key_value() {
            Some((number, last)) if !last.is_sealed => (*number, last.bytes),
            last => (last.map_or(0, |(number, _)| number + 1), 0),
        };
        let (start, mut places) = (Place { segment, offset, length: 0 }, Vec::new());
        if let Err(error) = self.write_frames(start, delete, &put, &mut places) {
            self.cut_back(start, places.last().map_or(segment, |place| place.segment));
            return Err(error);
        }
        for place in &places {
            self.segments.entry(place.segment).or_default().bytes = place.offset + place.length;
        }
        for ((header, _), place) in put.into_iter().zip(places) {
            self.insert(header, place);
        }
        Ok(())
    }

    /// Writes a frame for each record, or one with none. `places` gains each frame's before it is written.
    fn write_frames(
        &self,
        mut at: Place,
        mut delete: Vec<u64>,
        put: &[(Header, impl AsRef<[u8]>)],
        places: &mut Vec<Place>,
    ) -> io::Result<()> {
        let added: u64 = put.iter().map(|(header, _)| header.bytes).sum();
        let limit = ((self.live_bytes() + added) / SEGMENTS).clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES);
        let mut open: Option<BufWriter<File>> = None;
        for record in put.iter().map(Some).chain(put.is_empty().then_some(None)) {
            let body = record.map_or(&[][..], |(_, body)| body.as_ref());
            if at.offset > 0 && at.offset + body.len() as u64 > limit {
                open.take().map_or(Ok(()), finish)?;
                at = Place { segment: at.segment + 1, offset: 0, length: 0 };
            }
            let entry = Entry {
                queue: self.name.clone().filter(|_| at.offset == 0),
                floor: self.catalog.floor,
                delete: std::mem::take(&mut delete),
                put: record.map(|(header, _)| header.clone()),
            };
            let head = frame::encode(&entry, body, at.offset);
            at.length = (head.len() + body.len()) as u64;
            places.push(at);
            let file = match &mut open {
                Some(file) => file,
                None => open.insert(self.open_at(at)?),
            };
            file.write_all(&head)?;
            file.write_all(body)?;
            at.offset += at.length;
        }
        open.map_or(Ok(()), finish)?;
        if places.iter().any(|place| place.offset == 0) { sync_directory(&self.directory) } else { Ok(()) }
    }

    fn open_at(&self, at: Place) -> io::Result<BufWriter<File>> {
        let mut file = File::options().write(true).create(true).truncate(at.offset == 0).open(self.path(at.segment))?;
        file.seek(SeekFrom::Start(at.offset))?;
        Ok(BufWriter::with_capacity(64 << 10, file))
    }

    fn cut_back(&mut self, start: Place, last_segment: u64) {
        for segment in start.segment + u64::from(start.offset > 0)..=last_segment {
            let _ = fs::remove_file(self.path(segment));
        }
        let cut =
            File::options().write(true).open(self.path(start.segment)).and_then(|file| file.set_len(start.offset));
        if let Some(segment) = self.segments.get_mut(&start.segment) {
            segment.is_sealed = cut.is_err();
        }
    }
}

fn finish(file: BufWriter<File>) -> io::Result<()> {
    let file = file.into_inner()?;
    file.sync_data()?;
    uncache(&file);
    Ok(())
}

pub(super) fn sync_directory(directory: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(directory)?.sync_all() } else { Ok(()) }
}

fn release_cache(path: &Path) {
    if let Ok(file) = File::open(path) {
        uncache(&file);
    }
}

/// A growing spool would otherwise fill the system's cache, which a container's limit counts, and finding fresh pages
/// for it costs more than writing them.
fn uncache(_file: &File) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(_file, 0, None, rustix::fs::Advice::DontNeed);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reopened(directory: &Path) -> (Log, u64) {
        let files: Vec<_> = fs::read_dir(directory).unwrap().map(Result::unwrap).collect();
        let mut numbers: Vec<_> =
            files.iter().filter_map(|file| identify(file.file_name().to_str()?)).map(|(_, number)| number).collect();
        numbers.sort_unstable();
        let mut log = Log::new(directory, 1);
        for number in numbers {
            log.load(number).unwrap();
        }
        (log, files.iter().map(|file| file.metadata().unwrap().len()).sum())
    }

    #[test]
    fn random_changes_read_back_and_waste_under_a_fifth() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(3));
        let (mut log, mut model) = (Log::new(folder.path(), 1), BTreeMap::<u64, Vec<u8>>::new());
        for round in 0..300 {
            let delete: Vec<u64> = (0..random.usize(..8)).map(|_| random.u64(..400)).collect();
            let record = |_| {
                let (key, body) = (random.u64(..400), vec![random.u8(..); random.usize(..8000)]);
                (Header { key, bytes: body.len() as u64, ..Header::default() }, body)
            };
            let put: Vec<_> = (0..if round < 200 { 12 } else { 0 }).map(record).collect();
            model.retain(|key, _| !delete.contains(key));
            model.extend(put.iter().map(|(header, body)| (header.key, body.clone())));
            log.commit(Change { put, delete, floor: round }).unwrap();
            if round % 20 == 19 {
                let (again, used) = reopened(folder.path());
                log = again;
                let read = |key: &u64| (*key, log.read(*key).unwrap().unwrap().to_vec());
                assert!(log.catalog.records.keys().map(read).collect::<BTreeMap<_, _>>() == model);
                let live: u64 = log.catalog.records.values().map(Header::stored_bytes).sum();
                assert!(log.catalog.floor == round && used < live * 6 / 5 + 3 * MIN_SEGMENT_BYTES, "{used} for {live}");
            }
        }
    }

    #[test]
    fn a_frame_inside_a_damaged_payload_is_not_taken_for_a_record() {
        let forged = Entry { put: Some(Header { key: 7, ..Header::default() }), ..Entry::default() };
        let body = frame::encode(&forged, b"", 0);
        let mut file = [frame::encode(&Entry::default(), &body, 0), body].concat();
        file[0] = 0;
        assert_eq!(frame::scan(&file).count(), 0);
    }
}

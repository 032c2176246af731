//! What a relay calls itself: worked out at its first start, and kept in the data directory from then on.
//!
//! Relays that share a data directory have a file each: by their `id` or else their first file's name, and among those
//! that share that too, by the first *slot* whose file is not locked.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use tracing::{error, warn};

use crate::config::Plan;
use crate::connector::Identity;
use crate::store::make_private_directory;

const FORMAT: u32 = 1;
const NOT_IN_MARKS: &AsciiSet = &CONTROLS.add(b',').add(b' ').add(b'%');
const MAX_SLOTS: usize = 64;

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    #[serde(default)]
    mark: String,
    #[serde(default)]
    tenant: String,
}

/// An identity that this process has to itself.
pub struct Claim {
    pub(super) identity: Identity,
    /// Where the records of its copies and its sessions lie.
    pub(super) records: PathBuf,
    pub(super) lock: Option<File>,
}

fn hash(text: &str) -> String {
    format!("{:08x}", crc32fast::hash(text.as_bytes()))
}

/// The host name and the data directory, which tell new relays apart.
fn home(plan: &Plan) -> String {
    hash(&format!("{}\n{}", gethostname::gethostname().display(), plan.data_directory.display()))
}

/// Sessions at the sources are named after this, so it must not change.
fn derive(plan: &Plan, slot: usize) -> Saved {
    let (home, origin) = (home(plan), hash(&plan.origin));
    let mark = plan
        .id
        .as_ref()
        .map_or(format!("relay-{home}{origin}"), |id| utf8_percent_encode(id, NOT_IN_MARKS).to_string());
    Saved { format: FORMAT, mark, tenant: format!("{home}-{slot}") }
}

fn path(plan: &Plan, directory: &Path, slot: usize) -> PathBuf {
    directory.join(format!("identity-{}-{slot}.json", hash(plan.id.as_ref().unwrap_or(&plan.origin))))
}

/// `None` if a running relay has it.
fn lock(path: &Path) -> io::Result<Option<File>> {
    let writable = File::options().read(true).write(true).create(true).truncate(false).open(path);
    let file = writable.or_else(|error| File::open(path).map_err(|_| error))?;
    // A file system without locks is no reason to lose the identity.
    Ok((!matches!(file.try_lock(), Err(TryLockError::WouldBlock))).then_some(file))
}

fn first_free(plan: &Plan, directory: &Path) -> io::Result<(usize, PathBuf, File)> {
    make_private_directory(directory)?;
    for slot in 0..MAX_SLOTS {
        let path = path(plan, directory, slot);
        if let Some(file) = lock(&path)? {
            return Ok((slot, path, file));
        }
    }
    Err(io::Error::other(format!("{MAX_SLOTS} relays use it already")))
}

/// `None` if the file is new or damaged.
fn read(file: &mut File, path: &Path) -> Result<Option<Saved>, String> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    match serde_json::from_slice::<Saved>(&bytes) {
        Ok(Saved { format, .. }) if format != FORMAT => Err(format!(
            "{} has format {format}, and this topic-relay reads format {FORMAT}; run a newer one",
            path.display()
        )),
        Ok(saved) if !saved.mark.is_empty() && !saved.tenant.is_empty() => Ok(Some(saved)),
        _ if bytes.is_empty() => Ok(None),
        _ => {
            error!("{} is damaged, so the relay goes by its host name and data directory", path.display());
            Ok(None)
        }
    }
}

fn write(file: &mut File, saved: &Saved) -> io::Result<()> {
    file.set_len(0)?;
    file.rewind()?;
    file.write_all(format!("{}\n", serde_json::to_string(saved)?).as_bytes())?;
    file.sync_all()
}

impl Claim {
    /// For a relay that is starting.
    pub(super) fn establish(plan: &Plan) -> Result<Self, String> {
        // A server alone has no configuration, and never any sessions.
        if plan.origin.is_empty() && plan.services.is_empty() {
            return Ok(Self::new(plan, derive(plan, 0), 0, None));
        }
        let unsaved = |error: io::Error| {
            let directory = plan.data_directory.display();
            warn!(
                "the relay's identity cannot be saved in {directory} ({error}), so a new host name or path would make it another relay"
            );
        };
        let free = first_free(plan, &plan.data_directory)
            .map_err(unsaved)
            .or_else(|()| first_free(plan, &std::env::temp_dir().join(format!("topic-relay-{}", home(plan)))));
        let Ok((slot, path, mut file)) = free else { return Ok(Self::new(plan, derive(plan, 0), 0, None)) };
        if slot > 0 {
            let directory = plan.data_directory.display();
            warn!(
                "another relay of this name is running on {directory}, so this one has sessions of its own. If it is to replace that one, start it only once that has stopped"
            );
        }
        let saved = read(&mut file, &path)?.unwrap_or_else(|| {
            let new = derive(plan, slot);
            write(&mut file, &new).unwrap_or_else(unsaved);
            warn_of_predecessors(&path);
            new
        });
        Ok(Self::new(plan, saved, slot, Some(file)))
    }

    /// Every identity that has run this configuration. It fails if one of them is running.
    pub fn all(plan: &Plan) -> Result<Vec<Self>, String> {
        let mut claims = Vec::new();
        for slot in 0..MAX_SLOTS {
            let path = path(plan, &plan.data_directory, slot);
            if path.exists() {
                let file = lock(&path).map_err(|error| format!("cannot open {}: {error}", path.display()))?;
                let mut file = file.ok_or("the relay is running; stop it first")?;
                let saved = read(&mut file, &path)?.unwrap_or_else(|| derive(plan, slot));
                claims.push(Self::new(plan, saved, slot, Some(file)));
            }
        }
        if claims.is_empty() {
            let lack = format!("{} holds no identity for this configuration", plan.data_directory.display());
            match (&plan.cluster, &plan.id) {
                (Some(_), _) => {}
                // Copies are marked with the `id` alone, so they could be those of a relay that is running elsewhere.
                (None, Some(_)) => {
                    return Err(format!("{lack}; use the relay's own data directory, or start and stop it once here"));
                }
                (None, None) => warn!("{lack}, so this host's name and that path stand for it"),
            }
            claims.push(Self::new(plan, derive(plan, 0), 0, None));
        }
        Ok(claims)
    }

    fn new(plan: &Plan, saved: Saved, slot: usize, lock: Option<File>) -> Self {
        let mark = if plan.id.is_some() { derive(plan, slot).mark } else { saved.mark };
        let tenant = if plan.cluster.is_some() { mark.clone() } else { saved.tenant };
        let records = plan.data_directory.join(format!("copies-{}-{slot}", hash(&mark)));
        Self { identity: Identity { mark, tenant }, records, lock }
    }
}

fn warn_of_predecessors(own: &Path) {
    let files = own.parent().and_then(|directory| fs::read_dir(directory).ok()).into_iter().flatten().flatten();
    let mut others =
        files.filter(|file| file.file_name().to_string_lossy().starts_with("identity-")).map(|file| file.path());
    // Locking one to see whether it is in use could send a relay that is just starting to the next slot.
    let key = |path: &Path| Some(path.file_name()?.to_str()?.rsplit_once('-')?.0.to_owned());
    if let Some(other) = others.find(|path| key(path) != key(own)) {
        let (own, other) = (own.display(), other.display());
        warn!(
            "this is a new relay, since its `id` or its file's name is new. If only the file's name has changed, stop it and rename {other} to {own} to carry on as before"
        );
    }
}

//! A password or token that cannot be printed by accident.

use std::fmt;
use std::path::PathBuf;

use subtle::ConstantTimeEq;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Secret {
    Inline(String),
    /// Read at each use, so that a rotated file takes effect without a restart.
    File(PathBuf),
}

impl Secret {
    pub fn reveal(&self) -> Result<String, String> {
        match self {
            Self::Inline(text) => Ok(text.clone()),
            Self::File(path) => {
                let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
                Ok(encoding_rs::UTF_8.decode(&bytes).0.trim_end_matches(['\r', '\n']).to_owned())
            }
        }
    }

    pub fn is(&self, offered: &str) -> bool {
        self.reveal().is_ok_and(|own| own.as_bytes().ct_eq(offered.as_bytes()).into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

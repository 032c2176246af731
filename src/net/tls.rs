//! TLS settings from PEM files. They are read at each connect, so that rotated certificates need no restart.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, ConfigBuilder, ConfigSide, RootCertStore, ServerConfig, WantsVerifier, WantsVersions};

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TlsFiles {
    pub ca: Option<PathBuf>,
    /// The certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl TlsFiles {
    pub fn client(&self) -> Result<ClientConfig, String> {
        let roots = self.ca.as_deref().map_or_else(|| Ok(SYSTEM_ROOTS.clone()), read_roots)?;
        let builder = versions(ClientConfig::builder_with_provider(provider()))?.with_root_certificates(roots);
        match &self.identity {
            None => Ok(builder.with_no_client_auth()),
            Some((cert, key)) => builder.with_client_auth_cert(read_chain(cert)?, read_key(key)?).map_err(mismatch),
        }
    }

    /// With a CA, clients must show a certificate that it signed.
    pub fn server(&self) -> Result<ServerConfig, String> {
        let (cert, key) = self.identity.as_ref().ok_or("a TLS listener needs `certFile` and `keyFile`")?;
        let verifier = match &self.ca {
            Some(ca) => WebPkiClientVerifier::builder_with_provider(read_roots(ca)?, provider())
                .build()
                .map_err(|error| error.to_string())?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = versions(ServerConfig::builder_with_provider(provider()))?.with_client_cert_verifier(verifier);
        builder.with_single_cert(read_chain(cert)?, read_key(key)?).map_err(mismatch)
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs no long C build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn versions<S: ConfigSide>(
    builder: ConfigBuilder<S, WantsVersions>,
) -> Result<ConfigBuilder<S, WantsVerifier>, String> {
    builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())
}

fn mismatch(error: rustls::Error) -> String {
    format!("`certFile` and `keyFile` cannot be used together: {error}")
}

/// The parser's own errors may quote a line of the file, which could be part of a key.
fn unreadable(path: &Path, what: &str, error: pem::Error) -> String {
    match error {
        pem::Error::Io(error) => format!("cannot read {}: {error}", path.display()),
        _ => format!("{} holds no {what} in PEM form", path.display()),
    }
}

fn read_chain(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let chain = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.and_then(|chain| if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) });
    chain.map_err(|error| unreadable(path, "certificate", error))
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_file(path).map_err(|error| unreadable(path, "unencrypted private key", error))
}

fn read_roots(path: &Path) -> Result<Arc<RootCertStore>, String> {
    let mut roots = RootCertStore::empty();
    for certificate in read_chain(path)? {
        roots.add(certificate).map_err(|error| format!("{}: {error}", path.display()))?;
    }
    Ok(Arc::new(roots))
}

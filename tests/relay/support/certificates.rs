//! A private CA with one certificate, which serves for `localhost` as a server and as a client.

use std::path::Path;
use std::sync::LazyLock;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use serde_json::{Value, json};

pub static CERTIFICATES: LazyLock<Certificates> = LazyLock::new(Certificates::new);

pub struct Certificates([(&'static str, String); 3]);

impl Certificates {
    pub fn new() -> Self {
        let (ca_key, key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.distinguished_name.push(DnType::CommonName, format!("test CA {}", fastrand::u32(..)));
        let ca_pem = ca.self_signed(&ca_key).unwrap().pem();
        let certificate =
            CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &Issuer::new(ca, ca_key)).unwrap();
        Self([("ca.pem", ca_pem), ("cert.pem", certificate.pem()), ("key.pem", key.serialize_pem())])
    }

    /// Writes `ca.pem`, `cert.pem` and `key.pem`, and returns the `tls` block that names them.
    pub fn write(&self, folder: &Path) -> Value {
        std::fs::create_dir_all(folder).unwrap();
        self.0.iter().for_each(|(name, pem)| std::fs::write(folder.join(name), pem).unwrap());
        json!({"caFile": folder.join("ca.pem"), "certFile": folder.join("cert.pem"), "keyFile": folder.join("key.pem")})
    }
}

//! Loading certificates and keys.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

pub fn load_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates =
        certificates.with_context(|| format!("cannot load certificates from {path:?}"))?;
    ensure!(
        !certificates.is_empty(),
        "{path:?} has no certificate in PEM format"
    );
    Ok(certificates)
}

pub fn load_private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let context = || format!("cannot load an unencrypted private key in PEM format from {path:?}");
    // A syntax error can quote the file, so only the system's errors are passed on.
    let bytes = std::fs::read(path).with_context(context)?;
    PrivateKeyDer::from_pem_slice(&bytes)
        .ok()
        .with_context(context)
}

pub fn create_acceptor(certificate_path: &Path, key_path: &Path) -> Result<TlsAcceptor> {
    #[expect(deprecated, reason = "the NATS client uses this provider too")]
    let provider = crypto::ring::default_provider();
    let config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(
            load_certificates(certificate_path)?,
            load_private_key(key_path)?,
        )
        .with_context(|| {
            format!("cannot use the key {key_path:?} with the certificate {certificate_path:?}")
        })?;
    Ok(Arc::new(config).into())
}

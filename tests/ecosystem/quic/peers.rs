//! QUIC endpoints that trust each other. The benchmark uses these too.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::{
    ClientConfig, Connection, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig,
};

const NAME: &str = "server.example";

/// The two sides' settings, with a certificate that lives as long as they do.
pub struct Configs {
    pub server: ServerConfig,
    pub client: ClientConfig,
}

impl Configs {
    pub fn new(mut transport: TransportConfig) -> Result<Self> {
        // A loaded machine must not end a connection.
        transport.max_idle_timeout(None);
        let transport = Arc::new(transport);
        let made = rcgen::generate_simple_self_signed([NAME.to_owned()])?;
        let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
        let mut server = ServerConfig::with_single_cert(vec![made.cert.der().clone()], key.into())?;
        server.transport_config(Arc::clone(&transport));
        let mut roots = RootCertStore::empty();
        roots.add(made.cert.der().clone())?;
        let mut client = ClientConfig::with_root_certificates(Arc::new(roots))?;
        client.transport_config(transport);
        Ok(Self { server, client })
    }

    /// An endpoint that can both accept and connect, on a clone of `socket`.
    pub fn on_xudp(&self, socket: &xudp::UdpSocket) -> Result<Endpoint> {
        let (config, server) = (EndpointConfig::default(), Some(self.server.clone()));
        Ok(xudp_quinn::endpoint(config, server, socket.try_clone()?)?)
    }

    /// The same with none of xudp's code.
    pub fn stock(&self, socket: std::net::UdpSocket) -> Result<Endpoint> {
        let (config, server) = (EndpointConfig::default(), Some(self.server.clone()));
        Ok(Endpoint::new(
            config,
            server,
            socket,
            Arc::new(TokioRuntime),
        )?)
    }

    pub async fn connect(&self, client: &Endpoint, server: SocketAddr) -> Result<Connection> {
        let connecting = client.connect_with(self.client.clone(), server, NAME)?;
        Ok(connecting.await?)
    }
}

pub async fn accept(server: &Endpoint) -> Result<Connection> {
    let incoming = server.accept().await.context("the endpoint has closed")?;
    Ok(incoming.await?)
}

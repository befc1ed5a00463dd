//! A real HAProxy, with the configuration of the guide.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::Command;

use tempfile::TempDir;

use super::{Process, wait_until};

pub struct HaProxy {
    pub url: String,
    directory: TempDir,
    _process: Process,
}

impl HaProxy {
    /// `server_urls` are those of the servers `first` and `second`.
    pub fn start(server_urls: [&str; 2]) -> HaProxy {
        let (home, directory) = (env!("CARGO_MANIFEST_DIR"), TempDir::new().unwrap());
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let [first, second] = server_urls.map(|url| url.trim_start_matches("http://"));
        let mut command = Command::new(format!("{home}/target/haproxy/run"));
        command
            .args(["-db", "-f", &format!("{home}/haproxy.cfg")])
            .env("AUDIT_ADMIN_SOCKET", directory.path().join("admin"))
            .env("AUDIT_LISTEN", address.to_string())
            .envs([("AUDIT_FIRST", first), ("AUDIT_SECOND", second)]);
        let process = Process::spawn(&mut command);
        wait_until(|| TcpStream::connect(address).is_ok());
        HaProxy {
            url: format!("http://{address}"),
            directory,
            _process: process,
        }
    }

    /// Returns the reply of the admin socket.
    pub fn run_command(&self, command: &str) -> String {
        let mut socket = UnixStream::connect(self.directory.path().join("admin")).unwrap();
        writeln!(socket, "{command}").unwrap();
        io::read_to_string(socket).unwrap()
    }
}

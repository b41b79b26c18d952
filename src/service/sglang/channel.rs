//! Calls to the plug-in, whose `channel.py` describes the frames. Every call blocks.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::domain::{Error, ErrorKind, Result, Token};

/// The scheduler answers between two passes, and on a CPU one pass may take minutes.
const DEADLINE: Duration = Duration::from_secs(600);

/// Names a place in SGLang's cache.
#[derive(Clone, Copy, Serialize)]
pub struct Prefix<'a> {
    pub tokens: &'a [Token],
    pub salt: Option<&'a str>,
}

pub struct Call(UnixStream);

impl Call {
    pub fn begin(socket: &Path, prefix: Prefix<'_>, errand: Value) -> Result<Self> {
        let connect = || {
            let stream = UnixStream::connect(socket)?;
            stream.set_read_timeout(Some(DEADLINE))?;
            stream.set_write_timeout(Some(DEADLINE))?;
            Ok(stream)
        };
        let mut call = Self(connect().map_err(unanswered)?);
        call.send(0, json!([prefix, errand]).to_string().as_bytes())?;
        Ok(call)
    }

    pub fn send(&mut self, number: usize, bytes: &[u8]) -> Result<()> {
        let header = [number, bytes.len()].map(|it| (it as u64).to_le_bytes());
        self.0.write_all(header.as_flattened()).map_err(unanswered)?;
        self.0.write_all(bytes).map_err(unanswered)
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        serde_json::from_slice(&self.receive()?).map_err(|error| unanswered(error.into()))
    }

    /// The plug-in sends its frames in their order.
    pub fn receive(&mut self) -> Result<Vec<u8>> {
        let mut header = [[0; 8]; 2];
        self.0.read_exact(header.as_flattened_mut()).map_err(unanswered)?;
        let mut bytes = vec![0; u64::from_le_bytes(header[1]) as usize];
        self.0.read_exact(&mut bytes).map_err(unanswered)?;
        Ok(bytes)
    }
}

fn unanswered(error: io::Error) -> Error {
    ErrorKind::Unavailable.because(format!(
        "snapserve's plug-in in SGLang did not answer ({error}); send the request again"
    ))
}

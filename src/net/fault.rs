//! Why a request got no whole reply, and how far it had come.

use std::error::Error;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Dns,
    Connection,
    Tls,
    /// Only here may the service have seen the request.
    Exchange,
}

/// It never names the URL, which may hold a SAS.
#[derive(Debug)]
pub struct Fault {
    pub stage: Stage,
    pub cause: String,
}

impl Stage {
    pub fn fault(self, cause: impl Into<String>) -> Fault {
        Fault { stage: self, cause: cause.into() }
    }

    /// By the innermost cause, as the outer ones only name a layer.
    pub fn caused_by(self, error: &dyn Error) -> Fault {
        let causes = std::iter::successors(Some(error), |&cause| cause.source());
        self.fault(causes.last().unwrap_or(error).to_string())
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.cause)
    }
}

impl Error for Fault {}

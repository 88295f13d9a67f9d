//! What an error reply means, and what to do about it.
//!
//! Its body is searched but never repeated, as it can quote parts of a SAS or a signature.

use std::borrow::Cow;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;

use super::client::Client;
use super::credential::Credential;
use super::request::{Failure, Reply, Request, Target};
use crate::error::ErrorKind;
use crate::net::{Setback, excerpt, is_loopback};
use crate::store::Contact;

/// Azure allows 15 minutes.
const SUSPECT_SKEW: Duration = Duration::from_mins(14);

pub(super) struct Refusal<'a> {
    status: StatusCode,
    code: &'a str,
    reply: &'a Reply,
}

impl<'a> Refusal<'a> {
    pub fn new(status: StatusCode, reply: &'a Reply) -> Self {
        let in_body = || Some(reply.text().ok()?.split_once("<Code>")?.1.split_once('<')?.0);
        Refusal { status, code: reply.header("x-ms-error-code").or_else(in_body).unwrap_or_default(), reply }
    }

    pub fn setback(&self) -> Option<Setback> {
        let of_source = self.reply.header("x-ms-copy-source-status-code").and_then(|status| status.parse().ok());
        [Some(self.status), of_source].into_iter().flatten().find_map(|status| Setback::of(status, &self.reply.headers))
    }

    pub fn concerns_credential(&self) -> bool {
        matches!(self.status.as_u16(), 401 | 403)
    }

    /// The credential was not recognised, as opposed to not being allowed. Azurite answers a wrong
    /// key with the code that Azure keeps for its firewall.
    pub fn is_unauthenticated(&self) -> bool {
        self.status == 401
            || matches!(self.code, "AuthenticationFailed" | "AuthorizationFailure" | "InvalidAuthenticationInfo")
    }

    /// `None` for a failure that may pass.
    pub fn contact(&self) -> Option<Contact> {
        self.setback().is_none().then(|| if self.is_unauthenticated() { Contact::Refused } else { Contact::Good })
    }

    pub fn explain(&self, client: &Client, request: &Request<'_>, credential: &Credential) -> Failure {
        let subject = client.address.subject(request);
        let is_anonymous = matches!(credential, Credential::Anonymous);
        let is_hidden = is_anonymous && matches!(self.code, "ResourceNotFound" | "PublicAccessNotPermitted");
        let (kind, text) = if self.code == "CannotVerifyCopySource" && self.setback().is_none() {
            match self.status.as_u16() {
                404 | 412 => (ErrorKind::Changed, format!("the source of {subject} has been changed or deleted")),
                _ => (ErrorKind::Unsupported, format!("the service cannot read the source of {subject} by itself")),
            }
        } else if is_hidden || (self.concerns_credential() && self.code != "UnauthorizedBlobOverwrite") {
            (ErrorKind::Denied, format!("access to {subject} was refused: {}", self.diagnose(client, credential)))
        } else if matches!(self.code, "ContainerNotFound" | "FilesystemNotFound" | "ContainerBeingDeleted")
            || (self.status == 404 && matches!(request.target, Target::Container))
        {
            let (container, host) = (&client.address.container, client.address.blob.authority());
            (
                ErrorKind::Other,
                format!("the container {container:?} does not exist at {host}; check its name, or create it"),
            )
        } else {
            let (kind, problem) = self.meaning();
            (kind, format!("{subject} {problem}"))
        };
        let (status, code) = (self.status.as_u16(), excerpt(self.code));
        let id = excerpt(self.reply.header("x-ms-request-id").unwrap_or("unknown"));
        Failure {
            error: kind.because(format!("{text} ({status} {code}, request id {id})")),
            status,
            code,
            unsure: false,
        }
    }

    fn meaning(&self) -> (ErrorKind, &'static str) {
        use ErrorKind::*;
        match (self.status.as_u16(), self.code) {
            _ if self.setback().is_some() => {
                (Unavailable, "is out of reach: the service is overloaded or failing; try later")
            }
            (_, "BlobAlreadyExists" | "PathAlreadyExists") => (AlreadyExists, "exists already"),
            (_, "DirectoryNotEmpty" | "DirectoryIsNotEmpty") => (NotEmpty, "is a folder that is not empty"),
            (_, "PathConflict") => (NotAFolder, "has a file where its path needs a folder, or the reverse"),
            (_, "InvalidSourceOrDestinationResourceType") => {
                (IsAFolder, "cannot be replaced: one is a file, one a folder")
            }
            (_, "InvalidRenameSourcePath") => (Invalid, "lies inside the folder that is being moved"),
            (_, "RenameDestinationParentPathNotFound") => (NotFound, "has no parent folder"),
            (_, "PendingCopyOperation") => (Busy, "is the target of a copy that is still running; wait for it"),
            (_, code) if code.starts_with("Lease") => (Busy, "is leased by another client; wait, or break the lease"),
            (_, "BlobArchived") => (Archived, "is in the archive tier; rehydrate it to hot or cool first"),
            (_, "BlobBeingRehydrated") => {
                (Archived, "is still being rehydrated from the archive tier, which takes hours")
            }
            (_, code) if code.contains("Immutab") => {
                (NotPermitted, "is write-once, under a retention policy or a legal hold")
            }
            (_, "SnapshotsPresent") => (NotPermitted, "has snapshots, which would go with it; delete those first"),
            (_, "InvalidBlobType") => (NotPermitted, "is a type of blob that does not take this change"),
            (_, "BlobIsSealed") => (NotPermitted, "is an append blob that has been sealed"),
            (_, "UnauthorizedBlobOverwrite") => (Denied, "exists, and the SAS may only create; add the w permission"),
            (_, "InvalidBlockList" | "InvalidBlobOrBlock" | "InvalidBlockId") => {
                (BlocksLost, "has lost its staged blocks, or has another client's in their way")
            }
            (_, "BlockCountExceedsLimit" | "BlockListTooLong" | "MetadataTooLarge") | (413, _) => {
                (TooLarge, "would pass Azure's limit on blocks, size or metadata")
            }
            (_, "InvalidMetadata" | "EmptyMetadataKey") => (Invalid, "has metadata that Azure rejects; keep to ASCII"),
            (_, "InvalidUri" | "InvalidResourceName" | "OutOfRangeInput") => (Invalid, "is a name that Azure rejects"),
            (_, "AccountRequiresHttps") => (Denied, "is only served over HTTPS; use an https:// endpoint"),
            (404, _) => (NotFound, "does not exist"),
            (304 | 412 | 416, _) => (Changed, "has been changed or deleted by another client"),
            (405 | 501, _) => (Unsupported, "needs an operation that this service does not have"),
            (_, code)
                if code.contains("Unsupported")
                    || code.contains("NotSupported")
                    || code.contains("NotYetSupported") =>
            {
                (Unsupported, "needs an operation that this account does not have")
            }
            (300..400, _) => (Other, "was redirected, which is not followed; check --endpoint"),
            _ => (Other, "was refused by the service"),
        }
    }

    fn diagnose(&self, client: &Client, credential: &Credential) -> Cow<'static, str> {
        let body = self.reply.text().unwrap_or_default();
        let is_firewall = self.code == "AuthorizationFailure"
            && !body.contains("failed to authenticate")
            && !(body.is_empty() && is_loopback(&client.address.blob));
        let reason = match (self.code, credential) {
            ("AccountIsDisabled", _) => "the account is disabled; ask its owner",
            (_, Credential::Anonymous) => {
                "no credential was given, and the container is not public or does not exist; give a key, a SAS or \
                 an identity with --config or --auth"
            }
            _ if is_firewall => {
                "the account's firewall does not admit this machine; allow its address or network, or use a private endpoint"
            }
            ("KeyBasedAuthenticationNotPermitted", _) => {
                "the account forbids keys and their SAS; use an Entra identity"
            }
            ("AuthorizationSourceIPMismatch", _) => "the SAS is for other IP addresses; make one for this machine's",
            ("AuthorizationProtocolMismatch", _) => "the SAS is only for HTTPS; use an https:// endpoint",
            (_, Credential::Key(_)) => match self.clock_skew() {
                Some(skew) => {
                    let minutes = (skew.as_secs() + 30) / 60;
                    return format!("this machine's clock is {minutes} minutes off Azure's; set it right").into();
                }
                None if body.contains("date header") => {
                    "this machine's clock is more than 15 minutes off Azure's; set it right"
                }
                None if self.is_unauthenticated() => {
                    "the account key is wrong, or has been rotated; copy it again from the account's Access keys"
                }
                None => "the account does not allow this",
            },
            (_, Credential::Sas(sas)) if self.is_unauthenticated() => match sas.check_dates(self.date()) {
                Err(error) => return error.message.into(),
                Ok(()) if body.contains("time frame") || body.contains("expiry") => {
                    "the SAS has expired, or is not valid yet; make a new one"
                }
                Ok(()) => {
                    "the SAS is not for this container or folder, was altered, or has been revoked; make a new one"
                }
            },
            (_, Credential::Sas(_)) => {
                "the SAS lacks the permission; a mount needs rl to read and racwdl to write, and m to rename on ADLS"
            }
            (_, Credential::Entra(_)) if self.is_unauthenticated() => {
                "the account does not accept the token; check that the identity is in the account's tenant"
            }
            (_, Credential::Entra(_)) if client.under_acls => {
                "the ACL of this path or of a folder above it does not allow this, and no Storage Blob Data role does; \
                 add the identity to the ACL, or give it such a role"
            }
            (_, Credential::Entra(_)) => {
                "the identity lacks a data role; assign it Storage Blob Data Reader or Contributor (Owner alone is \
                 not enough), or on ADLS an ACL"
            }
        };
        reason.into()
    }

    /// The service's own time.
    fn date(&self) -> Timestamp {
        let date = self.reply.header("date").and_then(|date| httpdate::parse_http_date(date).ok());
        date.and_then(|date| date.try_into().ok()).unwrap_or_else(Timestamp::now)
    }

    fn clock_skew(&self) -> Option<Duration> {
        let skew = Timestamp::now().duration_since(self.date()).unsigned_abs();
        (skew > SUSPECT_SKEW).then_some(skew)
    }
}

//! POSIX attributes as blob metadata, under the names that azcopy, blobfuse2 and rclone use.

use std::fmt::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;

use crate::error::{ErrorKind, Result};
use crate::store::{Details, MAX_METADATA, MODE_KEY as MODE, SYMLINK_KEY as SYMLINK};

pub const OWNER: &str = "posix_owner";
pub const GROUP: &str = "posix_group";
/// azcopy's, in nanoseconds.
const MODTIME: &str = "modtime";
/// rclone's, in RFC 3339.
const MTIME: &str = "mtime";
/// Marks an xattr that plain metadata cannot hold: its name follows in hex, and its value is base64.
const ENCODED: &str = "xattr_";
const RESERVED: [&str; 8] = [MODE, OWNER, GROUP, MODTIME, MTIME, SYMLINK, "hdi_isfolder", "asv_isfolder"];
/// What the attributes above take at their longest, so that xattrs never crowd them out.
const RESERVED_BYTES: usize = 200;

impl Details {
    fn get(&self, name: &str) -> Option<&str> {
        self.metadata.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    fn set(&mut self, name: &str, value: Option<String>) {
        self.metadata.retain(|key, _| !key.eq_ignore_ascii_case(name));
        self.metadata.extend(value.map(|value| (name.to_owned(), value)));
    }

    /// Octal with a leading zero, or azcopy's decimal `st_mode`.
    pub fn mode(&self) -> Option<u16> {
        let text = self.get(MODE)?;
        let is_octal = text.starts_with('0') || text.len() < 4;
        u32::from_str_radix(text, if is_octal { 8 } else { 10 }).ok().map(|mode| (mode & 0o7777) as u16)
    }

    pub fn set_mode(&mut self, mode: Option<u16>) {
        self.set(MODE, mode.map(|mode| format!("0{mode:03o}")));
    }

    /// The user or group id under `OWNER` or `GROUP`.
    pub fn id(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok().filter(|&id| id != u32::MAX)
    }

    pub fn set_id(&mut self, name: &str, id: Option<u32>) {
        self.set(name, id.map(|id| id.to_string()));
    }

    pub fn mtime(&self) -> Option<SystemTime> {
        let from_rclone = self.get(MTIME).and_then(|text| text.parse::<Timestamp>().ok()?.try_into().ok());
        from_rclone.or_else(|| UNIX_EPOCH.checked_add(Duration::from_nanos(self.get(MODTIME)?.parse().ok()?)))
    }

    pub fn set_mtime(&mut self, time: Option<SystemTime>) {
        let time = time.map(|time| Timestamp::try_from(time).unwrap_or(Timestamp::MAX));
        self.set(MTIME, time.map(|time| time.to_string()));
        self.set(MODTIME, time.map(|time| time.as_nanosecond().to_string()));
    }

    /// Records the time that a blob shows, ahead of a change that would reset its Last-Modified.
    pub fn keep_mtime(&mut self, shown: SystemTime) {
        if self.mtime().is_none() {
            self.set_mtime(Some(shown));
        }
    }

    pub fn is_symlink(&self) -> bool {
        self.get(SYMLINK).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub fn mark_symlink(&mut self) {
        self.set(SYMLINK, Some("true".into()));
    }

    /// Names without `user.`, and values. Metadata that other tools wrote shows as xattrs too.
    pub fn xattrs(&self) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
        self.metadata.iter().filter_map(|(key, value)| {
            let key = key.to_ascii_lowercase();
            match key.strip_prefix(ENCODED) {
                Some(hex) => Some((from_hex(hex)?, BASE64_STANDARD.decode(value.strip_prefix(':')?).ok()?)),
                None => (!is_reserved(&key)).then(|| (key.into_bytes(), value.clone().into_bytes())),
            }
        })
    }

    pub fn set_xattr(&mut self, name: &[u8], value: Option<&[u8]>) -> Result<()> {
        let encoded = name.iter().fold(ENCODED.to_owned(), |mut key, byte| {
            let _ = write!(key, "{byte:02x}");
            key
        });
        let plain = str::from_utf8(name).ok().filter(|name| is_plain_name(name));
        plain.into_iter().chain([encoded.as_str()]).for_each(|key| self.set(key, None));
        let Some(value) = value else { return Ok(()) };
        match plain.zip(str::from_utf8(value).ok().filter(|text| is_plain_value(text))) {
            Some((name, text)) => self.set(name, Some(text.to_owned())),
            // The colon keeps an empty value from being an empty header.
            None => self.set(&encoded, Some(format!(":{}", BASE64_STANDARD.encode(value)))),
        }
        let size: usize = self.metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
        if size > MAX_METADATA - RESERVED_BYTES {
            return Err(ErrorKind::NoSpace.because("a blob holds about 8 KB of extended attributes in all"));
        }
        Ok(())
    }
}

fn is_reserved(key: &str) -> bool {
    RESERVED.contains(&key) || [ENCODED, "lakemount_"].iter().any(|prefix| key.starts_with(prefix))
}

fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_lowercase())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        && !is_reserved(name)
}

/// Whether a header carries it unchanged: signing folds white space.
fn is_plain_value(text: &str) -> bool {
    text.split(' ').all(|word| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_graphic()))
}

fn from_hex(hex: &str) -> Option<Vec<u8>> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Details {
        Details { metadata: [(name.to_owned(), value.to_owned())].into(), ..Details::default() }
    }

    #[test]
    fn reads_what_other_tools_write() {
        assert_eq!(with("Permissions", "33261").mode(), Some(0o755));
        assert_eq!(with("permissions", "0640").mode(), Some(0o640));
        let time = UNIX_EPOCH + Duration::new(1_600_000_000, 5);
        assert_eq!(with("Mtime", "2020-09-13T14:26:40.000000005+02:00").mtime(), Some(time));
        assert_eq!(with("modtime", "1600000000000000005").mtime(), Some(time));
        assert!(with("Is_Symlink", "True").is_symlink());
    }

    #[test]
    fn any_xattr_reads_back_and_touches_no_other_attribute() {
        let mut rng = fastrand::Rng::with_seed(1);
        let words: [&[u8]; 9] = [b"", b"team", b"Team", b"mtime", b"is_symlink", b"true", b" ", b"a.b", b"\xff\n"];
        for _ in 0..2000 {
            let mut pick = || [words[rng.usize(..9)], words[rng.usize(..9)]].concat();
            let (name, value, mut details) = (pick(), pick(), Details::default());
            details.set_xattr(&name, Some(b"old")).unwrap();
            details.set_xattr(&name, Some(&value)).unwrap();
            assert_eq!(details.xattrs().collect::<Vec<_>>(), [(name.clone(), value)]);
            assert!(details.mtime().is_none() && !details.is_symlink());
            details.set_xattr(&name, None).unwrap();
            assert_eq!(details, Details::default());
        }
    }
}

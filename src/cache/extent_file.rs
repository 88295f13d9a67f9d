//! One cached range of a blob on disk: its bytes, then a checksum for each 64 KiB of them.
//!
//! The file's name says all that the index needs, so a start reads no file. Nothing is synced:
//! every read checks the sums, which a power cut or a bad disk cannot keep right.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use bytes::Bytes;
use twox_hash::XxHash3_64;

use super::BlobId;
use crate::host::{Buffer, KIB, direct};

const CHECKED: u64 = 64 * KIB;
const FOLDER_ENTRY: u64 = 256;
const SUM_LEN: u64 = 8;

/// Those of the first pieces of some bytes. Just after these have arrived, they take a fifth of the time.
#[derive(Clone, Default)]
pub struct Checksums(Vec<u64>);

impl Checksums {
    /// `so_far` begins with the same bytes each time.
    pub fn extend(&mut self, so_far: &[u8]) {
        self.add(&so_far[..so_far.len() / CHECKED as usize * CHECKED as usize]);
    }

    fn add(&mut self, data: &[u8]) {
        let pieces = data.chunks(CHECKED as usize).skip(self.0.len());
        self.0.extend(pieces.map(XxHash3_64::oneshot));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExtentFile {
    pub blob: BlobId,
    pub offset: u64,
    pub len: u64,
    /// Unique, and rising with time. It is mixed into the sums, so that no other file's bytes pass for these.
    pub stamp: u64,
}

impl ExtentFile {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.len
    }

    /// With its sums and its entry in the folder, in whole blocks.
    pub fn size_on_disk(&self) -> u64 {
        (self.len + self.len.div_ceil(CHECKED) * SUM_LEN).next_multiple_of(4 * KIB) + FOLDER_ENTRY
    }

    pub fn name(&self) -> String {
        format!("{:x}-{:x}-{:x}-{:x}-{:x}", self.blob.name, self.blob.version, self.offset, self.len, self.stamp)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        let (blob, numbers) = name.split_once('-')?;
        let numbers: Vec<u64> = numbers.split('-').map(|n| u64::from_str_radix(n, 16).ok()).collect::<Option<_>>()?;
        let [version, offset, len, stamp] = numbers[..] else { return None };
        let file =
            ExtentFile { blob: BlobId { name: u128::from_str_radix(blob, 16).ok()?, version }, offset, len, stamp };
        (len > 0 && offset.checked_add(len).is_some() && file.name() == name).then_some(file)
    }

    pub fn write(&self, folder: &Path, data: &[u8], known: Checksums) -> io::Result<()> {
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(folder.join(self.name()))?;
        direct::write_at(&file, data, 0)?;
        file.write_all_at(&self.sums(0, data, known).flatten().collect::<Vec<u8>>(), self.len)
    }

    /// Reads `range` of the blob, which lies within this extent.
    pub fn read(&self, folder: &Path, range: Range<u64>) -> io::Result<Bytes> {
        let file = File::open(folder.join(self.name()))?;
        let (from, to) = (range.start - self.offset, range.end - self.offset);
        let (first, end) = (from / CHECKED * CHECKED, to.next_multiple_of(CHECKED).min(self.len));
        let mut data = Buffer::new(end - first);
        direct::read_at(&file, &mut data, first)?;
        let mut sums = vec![0; ((end - first).div_ceil(CHECKED) * SUM_LEN) as usize];
        file.read_exact_at(&mut sums, self.len + first / CHECKED * SUM_LEN)?;
        if !self.sums(first, &data, Checksums::default()).flatten().eq(sums) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "its checksum is wrong"));
        }
        Ok(data.freeze().slice((from - first) as usize..(to - first) as usize))
    }

    fn sums(&self, first: u64, data: &[u8], mut known: Checksums) -> impl Iterator<Item = [u8; SUM_LEN as usize]> {
        known.add(data);
        let places = (self.offset + first..).step_by(CHECKED as usize);
        known.0.into_iter().zip(places).map(|(sum, at)| (sum ^ self.stamp ^ at).to_le_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_reads_back_and_any_damage_is_caught() {
        let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        for stamp in 0..20 {
            let mut data = Buffer::new(rng.u64(1..1_500_000));
            rng.fill(&mut data);
            let (blob, offset, len) = (BlobId::new("s/", "k", "v"), rng.u64(..1 << 40), data.len() as u64);
            let file = ExtentFile { blob, offset, len, stamp };
            assert_eq!(ExtentFile::from_name(&file.name()), Some(file));
            let mut known = Checksums::default();
            (0..data.len()).step_by(rng.usize(1000..400_000)).for_each(|len| known.extend(&data[..len]));
            file.write(folder.path(), &data, known).unwrap();
            let from = rng.u64(..len);
            let to = rng.u64(from + 1..=len);
            assert!(file.read(folder.path(), offset + from..offset + to).unwrap() == data[from as usize..to as usize]);

            let on_disk = OpenOptions::new().write(true).open(folder.path().join(file.name())).unwrap();
            match stamp % 2 {
                0 => on_disk.write_all_at(&[!data[from as usize]], from).unwrap(),
                _ => on_disk.set_len(rng.u64(..len)).unwrap(),
            }
            assert!(file.read(folder.path(), offset + from..offset + to).is_err());
        }
    }
}

//! Reads a file or standard input as text, however it was saved.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};

/// For all manifests together, and for each catalogue file.
const MOST_BYTES: usize = 1 << 30;
/// A pipe is read in parts of this size. One buffer would need twice the limit to grow up to it.
const PART: usize = 8 << 20;

/// Keeps count of how much more may be read.
pub struct Reader {
    bytes_left: usize,
}

impl Default for Reader {
    fn default() -> Self {
        Self {
            bytes_left: MOST_BYTES,
        }
    }
}

pub fn display(path: &Path) -> String {
    if path == "-" {
        "standard input".to_owned()
    } else {
        path.display().to_string()
    }
}

impl Reader {
    /// `-` is standard input.
    pub fn text(&mut self, path: &Path, remarks: &mut Vec<String>) -> Result<String> {
        let mut read = || {
            if path == "-" {
                return decode(self.bytes(std::io::stdin(), 0)?);
            }
            let file = File::open(path)?;
            decode(self.bytes(&file, file.metadata()?.len())?)
        };
        let (text, remark) = read().with_context(|| display(path))?;
        remarks.extend(remark.map(|remark| format!("{}: {remark}", display(path))));
        Ok(text)
    }

    /// A pipe's `stated` length is 0.
    fn bytes(&mut self, mut source: impl Read, stated: u64) -> Result<Vec<u8>> {
        let too_large = || format!("the input is larger than {} GiB", MOST_BYTES >> 30);
        let room = |length| {
            let mut bytes = Vec::<u8>::new();
            let reserved = bytes.try_reserve_exact(length).ok();
            reserved.context("there is not enough memory to hold it")?;
            anyhow::Ok(bytes)
        };
        ensure!(stated <= self.bytes_left as u64, too_large());
        let (mut parts, length) = (Vec::<Vec<u8>>::new(), PART.max(stated as usize + 1));
        loop {
            let mut part = room(length)?;
            let count = source.by_ref().take(length as u64).read_to_end(&mut part)?;
            self.bytes_left = self.bytes_left.checked_sub(count).with_context(too_large)?;
            if count < length && parts.is_empty() {
                return Ok(part);
            }
            parts.push(part);
            if count < length {
                break;
            }
        }
        let mut bytes = room(parts.iter().map(Vec::len).sum())?;
        for part in parts {
            bytes.extend_from_slice(&part);
        }
        Ok(bytes)
    }
}

/// UTF-8, or UTF-16 as PowerShell's `>` writes it. Text in a Windows code page is read with a remark:
/// whatever bears on a plan is ASCII, which they all share.
pub(super) fn decode(bytes: Vec<u8>) -> Result<(String, Option<String>)> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        text.ok()
            .filter(|_| odd.is_empty())
            .context("not valid UTF-16")
    };
    let not_text = "it is not text; save it as UTF-8";
    let (mut text, remark) = match bytes[..] {
        [0xFF, 0xFE, ..] | [1..=0xFF, 0, ..] => (utf16(u16::from_le_bytes)?, None),
        [0xFE, 0xFF, ..] | [0, 1..=0xFF, ..] => (utf16(u16::from_be_bytes)?, None),
        _ => match String::from_utf8(bytes) {
            Ok(text) => (text, None),
            Err(error) => {
                let valid = error.utf8_error().valid_up_to();
                let mut bytes = error.into_bytes();
                ensure!(!bytes.contains(&0), not_text);
                let line = bytes[..valid].split(|byte| *byte == b'\n').count();
                // The byte-order mark is no part of the text.
                let marked = if bytes.starts_with("\u{feff}".as_bytes()) {
                    3
                } else {
                    0
                };
                bytes.drain(..marked);
                for byte in bytes.iter_mut().filter(|byte| !byte.is_ascii()) {
                    *byte = b'_';
                }
                let remark = format!("line {line} is not UTF-8, so what is not ASCII is read as _");
                (String::from_utf8(bytes)?, Some(remark))
            }
        },
    };
    // The YAML parser would take a NUL for the end, and lose the rest without a word.
    ensure!(!text.contains('\0'), not_text);
    // Files joined with `cat` have a mark at the start of each part.
    if text.contains('\u{feff}') {
        text.retain(|c| c != '\u{feff}');
    }
    if !text.contains('\n') {
        text = text.replace('\r', "\n");
    }
    Ok((text, remark))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_pipe_is_put_together_whole() {
        let sent = b"1234567".repeat(PART / 3);
        assert!(Reader::default().bytes(&sent[..], 0).unwrap() == sent);
    }

    #[test]
    fn the_limit_is_for_all_files_together() {
        let mut reader = Reader { bytes_left: 10 };
        assert_eq!(reader.bytes(&b"123456"[..], 0).unwrap(), b"123456");
        assert!(reader.bytes(&b"12345"[..], 0).is_err());
        assert!(reader.bytes(&b"1234"[..], 4).is_ok());
    }
}

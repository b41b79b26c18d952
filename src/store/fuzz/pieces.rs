//! The envelope, plain and encrypted. The parts are a file, and edits to it of three bytes each.

use crate::store::format::{Flaw, HEADER_BYTES, Header, Key, Kind, Vault};

fn vaults() -> [Vault; 3] {
    [None, Some([1; 32]), Some([2; 32])].map(Vault::new)
}

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let seed = |vault: &Vault, kind, edits: &[u8]| {
        let about = Header { kind, tenant: Key([3; 16]), key: Key([4; 16]) };
        vec![vault.seal(about, b"a payload").parts().concat(), edits.to_vec()]
    };
    let [plain, sealed, _] = &vaults();
    vec![seed(plain, Kind::Piece, &[90, 0, 1]), seed(sealed, Kind::Ledger, &[8, 0, 3, 10, 0, 3])]
}

pub fn run(parts: &[&[u8]]) -> bool {
    let [file, edits] = parts else { return false };
    let Ok(about) = Header::parse(file) else { return false };
    let (payload, vaults) = (&file[HEADER_BYTES..], vaults());
    assert_eq!(Key::parse(&about.key.to_string()), Some(about.key));

    for (index, vault) in vaults[..2].iter().enumerate() {
        if let Ok((found, body)) = vault.open(about.key, &mut file.to_vec()) {
            assert_eq!((found, body.len()), (about, payload.len()));
        }

        let sound = vault.seal(about, payload).parts().concat();
        assert_eq!(Header::file_bytes(&sound), sound.len() as u64);
        assert_eq!(Header::is_encrypted(&sound), vault.encrypts());
        assert_eq!(vault.open(about.key, &mut sound.clone()), Ok((about, payload)));
        let other_name = Key(about.key.0.map(|byte| !byte));
        assert!(vault.open(other_name, &mut sound.clone()).is_err(), "it opens under another name");
        let other_vault = &vaults[index + 1];
        assert!(other_vault.open(about.key, &mut sound.clone()).is_err(), "another key opens it");

        let mut damaged = edited(&sound, edits);
        let (changed, same_version) = (damaged != sound, damaged.get(..12) == sound.get(..12));
        match vault.open(about.key, &mut damaged) {
            Ok(_) => assert!(!changed, "a damaged file opens"),
            Err(Flaw::Version(_)) => assert!(!same_version, "damage passes for a newer format"),
            Err(_) => assert!(changed),
        }
    }
    true
}

/// An edit is a place and the bits to flip there. With no bits, the file gets that length.
fn edited(file: &[u8], edits: &[u8]) -> Vec<u8> {
    let mut file = file.to_vec();
    for &[low, high, bits] in edits.as_chunks().0.iter().take(16) {
        let at = usize::from(u16::from_le_bytes([low, high]));
        match file.get_mut(at) {
            Some(byte) if bits != 0 => *byte ^= bits,
            _ => file.resize(at, 0),
        }
    }
    file
}

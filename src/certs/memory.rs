//! The identities that some model still has, by what they were opened from.
//!
//! Every change to a load balancer reads all its certificates again, and OpenSSL takes a millisecond or more for each.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Parts;
use crate::digest::sha256;
use crate::model::{Identity, Original};

struct Memory {
    identities: BTreeMap<Key, Weak<Identity>>,
    /// The size at which those that have gone are next swept out.
    sweep_at: usize,
}

pub type Key = [u8; 32];

static MEMORY: Mutex<Memory> = Mutex::new(Memory { identities: BTreeMap::new(), sweep_at: 0 });

pub fn key(Parts { certificate, key, intermediates, passphrase }: &Parts) -> Key {
    let parts = [Some(certificate), key.as_ref(), intermediates.as_ref(), passphrase.as_ref()];
    sha256(parts.map(|part| part.map(|bytes| sha256(bytes)).unwrap_or_default()).as_flattened())
}

pub fn recall(key: &Key) -> Option<Identity> {
    let original = MEMORY.lock().identities.get(key)?.upgrade()?;
    Some(copy_of(original))
}

pub fn keep(key: Key, identity: Identity) -> Identity {
    let (original, mut memory) = (Arc::new(identity), MEMORY.lock());
    if memory.identities.len() >= memory.sweep_at {
        memory.identities.retain(|_, identity| identity.strong_count() > 0);
        memory.sweep_at = 2 * memory.identities.len() + 16;
    }
    memory.identities.insert(key, Arc::downgrade(&original));
    copy_of(original)
}

fn copy_of(original: Arc<Identity>) -> Identity {
    let copy = Identity::clone(&original);
    Identity { original: Original::new(original), ..copy }
}

//! Which certificate serves which name, as the filters of a `crt-list`.
//!
//! Left to itself, haproxy goes by the order of the list, serves expired certificates, and in some versions prefers a
//! wildcard's ECDSA key to the exact name. So each name is given to its certificates here.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::model::{Identity, KeyKind, ServerName, Termination};

/// Of one line. haproxy takes 2,048 words and 65,536 bytes.
const MOST_FILTERS: usize = 2000;
const MOST_BYTES: usize = 65_000;

/// The lines of the list after the default's, as a certificate and what follows its file's name.
pub fn lines(termination: &Termination, now: i64) -> Vec<(&Identity, String)> {
    let all: Vec<&Identity> = termination.identities().collect();
    if all.len() == 1 {
        return Vec::new();
    }
    let chosen = choose(termination, &all, now);
    let key = |place: usize| all[place].credential().key;
    let mut names = vec![Vec::new(); all.len()];
    let mut exceptions = BTreeMap::<(usize, ServerName), Vec<String>>::new();
    for (name, places) in &chosen {
        places.iter().for_each(|&place| names[place].push(*name));
        let Some((wildcard, rivals)) = name.wildcard().and_then(|wildcard| chosen.get_key_value(&wildcard)) else {
            continue;
        };
        for &rival in rivals.iter().filter(|&&rival| key(rival) < key(places[0])) {
            exceptions.entry((rival, (*wildcard).clone())).or_default().push(format!(" !{name}"));
        }
    }
    let mut lines = Vec::new();
    for (place, names) in names.into_iter().enumerate() {
        let mut plain = Vec::new();
        for name in names {
            match exceptions.remove(&(place, name.clone())) {
                // An exception counts only on its wildcard's line.
                Some(others) => lines.push((place, one_line([format!(" {name}")].into_iter().chain(others)))),
                None => plain.push(format!(" {name}")),
            }
        }
        lines.extend(plain.chunks(MOST_BYTES / (ServerName::LONGEST + 1)).map(|filters| (place, filters.concat())));
    }
    // The model's order of the others means nothing, so it must not show in the file.
    lines.sort_by(|a, b| (&a.1, key(a.0)).cmp(&(&b.1, key(b.0))));
    lines.into_iter().map(|(place, filters)| (all[place], filters)).collect()
}

fn one_line(filters: impl Iterator<Item = String>) -> String {
    let mut length = 0;
    let fits = |filter: &String| {
        length += filter.len();
        length <= MOST_BYTES
    };
    filters.take(MOST_FILTERS).take_while(fits).collect()
}

/// For each name, the place in `all` of the best certificate, and of the one for clients that cannot use its ECDSA key.
fn choose<'a>(termination: &Termination, all: &[&'a Identity], now: i64) -> BTreeMap<&'a ServerName, Vec<usize>> {
    let mut holders = BTreeMap::<&ServerName, Vec<usize>>::new();
    for (place, identity) in all.iter().enumerate() {
        identity.credential().names.iter().for_each(|name| holders.entry(name).or_default().push(place));
    }
    let fitness: Vec<_> =
        all.iter().map(|it| (termination.mismatch(it).is_some(), it.credential().validity(now))).collect();
    let rank = |&(is_wildcard, place): &(bool, usize)| {
        let (it, chain) = (all[place].credential(), &all[place].chain_pem);
        let (latest, highest) = (Reverse((it.period.until, it.period.from)), Reverse((it.serial.len(), &it.serial)));
        (fitness[place], is_wildcard, it.key, latest, place != 0, highest, Reverse(chain.len()), chain)
    };
    let best_for = |name: &ServerName, exact: &[usize]| {
        let wild = name.wildcard().and_then(|wildcard| holders.get(&wildcard)).into_iter().flatten();
        let mut ranked: Vec<_> = exact.iter().map(|&it| (false, it)).chain(wild.map(|&it| (true, it))).collect();
        ranked.sort_by_key(rank);
        let has_key = |place: usize, kind| all[place].credential().key == kind;
        let mut ranked = ranked.into_iter().map(|(_, place)| place);
        let best = ranked.next();
        let spare = ranked.find(|&place| has_key(place, KeyKind::Rsa));
        best.into_iter().chain(spare.filter(|_| best.is_some_and(|best| has_key(best, KeyKind::Ecdsa)))).collect()
    };
    holders.iter().map(|(name, exact)| (*name, best_for(name, exact))).collect()
}

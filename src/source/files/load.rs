//! Reading one file, with the certificates that it names, into a load balancer. It is accepted or refused whole.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::convert::Loader;
use super::cut::unfinished_listener;
use super::format::SCHEMA;
use super::missing::add_missing_fields;
use super::refused::Refused;
use crate::digest::sha256;
use crate::model::{Id, Limit, Model};
use crate::source::spec::document::{self, MAX_BYTES, Syntax};
use crate::source::spec::{Converter, MAX_PROBLEMS, Origin, Problem, decode};

/// For all the certificates of one load balancer together.
const MAX_NAMED_BYTES: usize = Limit::CertificateBytes.most();

impl Loader<'_> {
    pub fn load(&self, file: &Path) -> Result<Model, Refused> {
        self.load_announcing(file, &mut |_| Ok(()), &mut None)
    }

    /// Reads a file that is not in `served` yet, as it would be read there. Also gives warnings.
    pub fn load_draft(&self, file: &Path, served: &Path) -> Result<(Model, BTreeSet<String>), Refused> {
        let (beside, mut warnings) = (directory_of(file), BTreeSet::new());
        let mut find = |name: &str| {
            let (there, here) = (served.join(name), beside.join(name));
            let content = |path: &Path| read_regular_file(path).ok();
            let warning = match (content(&there), content(&here)) {
                (None, Some(_)) => {
                    warnings.insert(format!("{} is missing; copy {} there", there.display(), here.display()));
                    return here;
                }
                (Some(a), Some(b)) if a != b => format!("{} is used, not {}", there.display(), here.display()),
                _ => return there,
            };
            warnings.insert(warning);
            there
        };
        let mut reader =
            Reader { loader: self, find: &mut find, announce: &mut |_| Ok(()), bytes_left: MAX_NAMED_BYTES };
        let model = reader.load(file, &mut None).map_err(|problems| Refused::new(file, problems))?;
        Ok((model, warnings))
    }

    /// Calls `announce` with each path before it is read, and leaves the SHA-256 of the file's bytes in `digest`.
    pub(super) fn load_announcing(
        &self,
        file: &Path,
        announce: &mut dyn FnMut(&Path) -> io::Result<()>,
        digest: &mut Option<String>,
    ) -> Result<Model, Refused> {
        let find = &mut |name: &str| directory_of(file).join(name);
        let mut reader = Reader { loader: self, find, announce, bytes_left: MAX_NAMED_BYTES };
        reader.load(file, digest).map_err(|problems| Refused::new(file, problems))
    }
}

struct Reader<'a> {
    loader: &'a Loader<'a>,
    /// The path of a file that the load balancer's file names.
    find: &'a mut dyn FnMut(&str) -> PathBuf,
    announce: &'a mut dyn FnMut(&Path) -> io::Result<()>,
    bytes_left: usize,
}

impl Reader<'_> {
    fn load(&mut self, file: &Path, digest: &mut Option<String>) -> Result<Model, Vec<Problem>> {
        let unreadable =
            |error| Problem::new(format!("cannot read the file: {error}"), "check its path and permissions");
        let bytes = self.read(file).map_err(|error| vec![unreadable(error)])?;
        *digest = Some(hex::encode(sha256(&bytes)));
        let name = file.file_name().unwrap_or_default();
        let syntax = syntax_of(name)
            .ok_or_else(|| vec![Problem::new("this is not a .yaml, .yml or .json file", "rename it to be served")])?;
        let id = id_of(name).map_err(|problem| vec![problem])?;
        let document = document::parse(&bytes, syntax).map_err(|problem| vec![problem])?;
        let loader = self.loader;
        let converted = decode(&document, &SCHEMA, Origin::File).and_then(|fields| {
            let model =
                loader.convert(&id, &fields, Converter::new(Origin::File, &mut |name, _| self.read_named(name)))?;
            unfinished_listener(&document, &fields).map_or(Ok(model), |problem| Err(vec![problem]))
        });
        let locate =
            |it: Problem| Problem { position: it.position.or(Some(document::locate(&document, &it.route))), ..it };
        converted.map_err(|mut problems| {
            add_missing_fields(&document, &mut problems);
            let more = (problems.len() >= MAX_PROBLEMS).then(|| {
                Problem::new(format!("only the first {MAX_PROBLEMS} faults are named"), "mend them, and check again")
            });
            problems.into_iter().take(MAX_PROBLEMS).map(locate).chain(more).collect()
        })
    }

    fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        (self.announce)(path)?;
        read_regular_file(path)
    }

    /// A file that the load balancer's file names.
    fn read_named(&mut self, name: &str) -> Result<Vec<u8>, Problem> {
        let too_much = || {
            let (each, all) = (MAX_BYTES >> 20, MAX_NAMED_BYTES >> 20);
            Problem::new(format!("certificate files may hold {each} MiB each and {all} MiB in all"), "use smaller ones")
        };
        if self.bytes_left == 0 {
            return Err(too_much());
        }
        let path = (self.find)(name);
        let bytes = self.read(&path).map_err(|error| {
            Problem::new(format!("cannot read {}: {error}", path.display()), "give a path relative to this file")
        })?;
        self.bytes_left = self.bytes_left.saturating_sub(bytes.len());
        if bytes.len() > MAX_BYTES { Err(too_much()) } else { Ok(bytes) }
    }
}

/// Reads one byte past the limit, so that the caller can tell. Never waits for a pipe or a device.
fn read_regular_file(path: &Path) -> io::Result<Vec<u8>> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let mut bytes = Vec::new();
    file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn directory_of(file: &Path) -> &Path {
    file.parent().unwrap_or(Path::new(""))
}

fn syntax_of(name: &OsStr) -> Option<Syntax> {
    match Path::new(name).extension()?.to_ascii_lowercase().to_str()? {
        "yaml" | "yml" => Some(Syntax::Yaml),
        "json" => Some(Syntax::Json),
        _ => None,
    }
}

/// Editors' leftovers are hidden or have an extension of their own.
pub fn is_load_balancer_file(name: &OsStr) -> bool {
    !name.as_encoded_bytes().starts_with(b".") && syntax_of(name).is_some()
}

pub fn id_of(name: &OsStr) -> Result<Id, Problem> {
    let stem = Path::new(name).file_stem().unwrap_or_default().to_string_lossy();
    stem.parse().map_err(|invalid| Problem::new(format!("the file's name is its id, and {invalid}"), "rename it"))
}

/// The names of a directory's load balancer files, sorted. A partial listing is an error.
pub fn list(directory: &Path) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name();
        if is_load_balancer_file(&name) && (entry.file_type()?.is_file() || !entry.path().is_dir()) {
            names.push(name);
        }
    }
    names.sort();
    Ok(names)
}

/// The one file of an id, if it has just one.
pub fn only_file(files: &[PathBuf]) -> Result<&Path, Refused> {
    match files {
        [file] => Ok(file),
        _ => {
            let others: Vec<_> = files.iter().skip(1).map(|file| file.display().to_string()).collect();
            let problem = Problem::new(format!("{} has the same id", others.join(" and ")), "remove or rename one");
            Err(Refused::new(files.first().map_or(Path::new(""), PathBuf::as_path), [problem]))
        }
    }
}

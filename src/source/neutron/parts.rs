//! What the source's loops and passes all work with.

use std::sync::Arc;

use anyhow::Result;

use super::inbox::{Inbox, Message};
use super::journal::Journal;
use super::roster::Roster;
use super::server::Server;
use crate::engine::Engine;
use crate::model::Id;
use crate::settings;

pub struct Parts {
    pub engine: Engine,
    pub settings: settings::Agent,
    pub server: Arc<Server>,
    pub journal: Arc<Journal>,
    pub roster: Roster,
    pub inbox: Inbox,
}

impl Parts {
    pub fn new(engine: &Engine, settings: &settings::Agent, server: Server) -> Self {
        let (server, journal) = (Arc::new(server), Arc::new(Journal::open(engine, &settings.host)));
        let roster = Roster::new(engine.clone(), server.clone(), journal.clone());
        Self { engine: engine.clone(), settings: settings.clone(), server, journal, roster, inbox: Inbox::default() }
    }

    pub fn post(&self, id: &Id, message: Message, request_id: Option<&str>) {
        self.inbox.post(id, message);
        self.engine.request(id, request_id);
    }

    pub async fn is_ours(&self, id: &Id) -> Result<bool> {
        self.roster.is_ours(id, self.inbox.last_cast(id)).await
    }
}

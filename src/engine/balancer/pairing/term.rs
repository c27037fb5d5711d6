//! How firmly an instance has the VIPs, from its peers' word and from roll calls of its neighbours. No I/O.

use std::time::Duration;

use tokio::time::Instant;

use super::rank::Tenure;

/// For two active sides to hear each other once they can, and then some.
const HEALING: Duration = Duration::from_secs(10);

pub struct Term {
    tenure: Tenure,
    /// In a row. `None` until the neighbours have been asked in this role.
    silent_roll_calls: Option<u8>,
    /// The tenure that it had before it was isolated, and when that was last confirmed.
    isolation: Option<(Tenure, Instant)>,
    /// It has let the VIPs go once in this isolation. An instance that is only deaf is still heard, so no standby would
    /// take them otherwise.
    has_offered_vips: bool,
}

impl Term {
    pub fn new(tenure: Tenure) -> Self {
        Self { tenure, silent_roll_calls: None, isolation: None, has_offered_vips: false }
    }

    /// At each change of role.
    pub fn restart(&mut self, is_active: bool) {
        (self.tenure, self.silent_roll_calls, self.isolation) = (Tenure::Fresh, None, None);
        if self.has_offered_vips && is_active {
            self.isolate();
        }
    }

    pub fn tenure(&self) -> Tenure {
        self.tenure
    }

    /// The tenure that decides its priority.
    pub fn claim(&self, is_unopposed: bool) -> Tenure {
        match self.tenure {
            _ if self.has_offered_vips => Tenure::Isolated,
            Tenure::Fresh if is_unopposed => Tenure::Unopposed,
            tenure => tenure,
        }
    }

    pub fn is_answered(&self) -> bool {
        self.silent_roll_calls == Some(0)
    }

    pub fn is_unanswered(&self) -> bool {
        self.silent_roll_calls > Some(0)
    }

    /// Whether the next roll call may cost it the VIPs.
    pub fn is_in_doubt(&self) -> bool {
        self.is_unanswered() && !self.has_offered_vips
    }

    pub fn should_offer_vips(&self) -> bool {
        self.silent_roll_calls > Some(1) && !self.has_offered_vips
    }

    pub fn note_handover(&mut self) {
        self.has_offered_vips |= self.should_offer_vips();
    }

    /// It stands by, and hears a peer.
    pub fn rejoin(&mut self) {
        self.has_offered_vips = false;
    }

    /// Every peer has accepted it as the active one.
    pub fn settle(&mut self) {
        *self = Self { silent_roll_calls: Some(0), ..Self::new(Tenure::Settled) };
    }

    pub fn note_answer(&mut self) {
        self.silent_roll_calls = Some(0);
        // A split that has healed would have been decided by now, so the neighbours had only been slow.
        if let Some((before, _)) = self.isolation.take_if(|(_, last)| last.elapsed() > HEALING) {
            self.tenure = before;
        }
        self.has_offered_vips &= self.tenure == Tenure::Isolated;
    }

    pub fn note_silence(&mut self) {
        self.silent_roll_calls = Some(self.silent_roll_calls.unwrap_or(0).saturating_add(1));
        self.isolate();
    }

    fn isolate(&mut self) {
        self.isolation = Some((self.isolation.map_or(self.tenure, |(before, _)| before), Instant::now()));
        self.tenure = Tenure::Isolated;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_isolated_instance_offers_the_vips_once_and_ranks_low_until_a_split_would_have_been_decided() {
        let mut term = Term::new(Tenure::Settled);
        term.note_silence();
        assert_eq!((term.claim(false), term.should_offer_vips()), (Tenure::Isolated, false));
        term.note_silence();
        assert!(term.should_offer_vips());
        term.note_handover();

        // Nobody took them.
        term.restart(false);
        assert_eq!(term.claim(true), Tenure::Isolated);
        term.restart(true);
        (0..3).for_each(|_| term.note_silence());
        assert!(!term.should_offer_vips());

        term.note_answer();
        assert_eq!(term.claim(false), Tenure::Isolated);
        tokio::time::sleep(HEALING * 2).await;
        term.note_answer();
        assert_eq!(term.claim(false), Tenure::Fresh);
    }
}

//! What a change would do.

use anyhow::Result;

use crate::engine::Shared;
use crate::engine::balancer::Balancer;
use crate::engine::balancer::leftovers::replaced_ports;
use crate::engine::view::Plan;
use crate::haproxy::config::Peering;
use crate::model::{self, Method, Model, Port};
use crate::net::Layout;

impl Balancer {
    pub async fn plan(&self, shared: &Shared, model: &Model) -> Result<Plan> {
        let (old, lb) = (self.record.model.as_deref(), &model.load_balancer);
        if let Some(fault) = shared.haproxy.unsupported(lb).first() {
            anyhow::bail!("{}: {fault}", fault.object);
        }
        shared.net.check_fit(&self.id, model, self.served()).await?;
        if model.has_peers() {
            shared.vrrp.binary()?;
        }
        let mut steps = model::describe_change(old, model);
        let preview = |kept: Vec<Port>| shared.net.preview(&self.id, Layout::keeping(model, &kept));
        let replaced = old.map(|old| replaced_ports(old, model)).unwrap_or_default();
        let at_once = preview([replaced, self.leftover_ports()].concat()).await?;
        let (first, last): (Vec<_>, _) =
            preview(self.leftover_ports()).await?.into_iter().partition(|it| at_once.contains(it));
        steps.extend(first.into_iter().chain(last.iter().map(|step| format!("afterwards, {step}"))));
        let must_reload = self.reason_to_reload(model, &self.added_ports(model));
        let effect = self.proxy.preview(lb, Peering::of(&model.instance).as_ref(), must_reload)?;
        let method = effect.method.max(if steps.is_empty() { Method::Unchanged } else { Method::Live });
        Ok(Plan { steps, method, reason: effect.reason })
    }
}

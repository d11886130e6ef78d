//! The process-wide registry, and the text of `/metrics`.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use prometheus::proto::MetricFamily;
use prometheus::{Registry, TextEncoder};

use super::metric::{self, ExportedBy, Metric, MetricGroup, MetricKind, openmetrics, summary};
use super::{
    autoscaler, azure, controller, disruption, dry_run, karpenter, lifecycle, pools, process,
    settings, state,
};

/// The metrics of each file of events, in the order of `docs/metrics.md`.
pub(super) static GROUPS: &[&MetricGroup] = &[
    &lifecycle::GROUP,
    &state::GROUP,
    &super::cost::GROUP,
    &disruption::GROUP,
    &super::pause::GROUP,
    &dry_run::GROUP,
    &azure::GROUP,
    &pools::GROUP,
    &autoscaler::GROUP,
    &controller::GROUP,
    &process::GROUP,
];

/// Exported only with `KARPENTER_METRICS`.
pub(super) static KARPENTER_GROUPS: &[&MetricGroup] = &[
    &karpenter::GROUP,
    &karpenter::inventory::GROUP,
    &karpenter::disruption::GROUP,
];

type Collector = Arc<dyn Fn(&mut String) + Send + Sync>;
static COLLECTOR: Mutex<Option<Collector>> = Mutex::new(None);

static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    // Karpenter's counters count even when they are not exported, so their series need removing too.
    metric::register((GROUPS.iter().chain(KARPENTER_GROUPS)).flat_map(|group| group.metrics()));
    let registry = Registry::new();
    for metric in exported() {
        registry
            .register(metric.collector())
            .expect("metric names are unique");
        metric.create_at_zero(None);
    }
    #[cfg(target_os = "linux")]
    registry
        .register(Box::new(
            prometheus::process_collector::ProcessCollector::for_self(),
        ))
        .expect("no declared metric starts with process_");
    registry
});

fn exported() -> impl Iterator<Item = &'static Metric> {
    let optional = KARPENTER_GROUPS
        .iter()
        .filter(|_| settings::karpenter_enabled());
    let groups = GROUPS.iter().chain(optional);
    groups.flat_map(|group| group.metrics())
}

pub(super) fn init() {
    LazyLock::force(&REGISTRY);
}

/// Has the leader call `collect` at the start of every scrape, for gauges with a series for each pod
/// or node. It writes them as text with [`metric::Gauge::page`], since in the registry each series
/// would take kilobytes.
pub fn on_scrape(collect: impl Fn(&mut String) + Send + Sync + 'static) {
    *COLLECTOR.lock() = Some(Arc::new(collect));
}

fn gather() -> Vec<MetricFamily> {
    azure::refresh_tokens();
    let leading = process::is_leading();
    let hidden: Vec<&str> = exported()
        .filter(|metric| metric.scope == ExportedBy::Leader && !leading)
        .map(|metric| metric.name)
        .collect();
    let mut families = metric::atomically(|| REGISTRY.gather());
    families.retain(|family| !hidden.contains(&family.name()));
    for metric in exported().filter(|metric| metric.kind == MetricKind::Summary) {
        let named = |family: &&mut MetricFamily| family.name() == metric.name;
        families.iter_mut().filter(named).for_each(summary::convert);
    }
    families
}

/// The content type and body of `/metrics` for a request with this `Accept` header: OpenMetrics,
/// with exemplars, if the client asks for it, and otherwise Prometheus's text format.
pub fn render(accept: Option<&str>) -> (&'static str, String) {
    let mut text = String::new();
    let collect = COLLECTOR.lock().clone();
    if let Some(collect) = collect.filter(|_| process::is_leading()) {
        collect(&mut text);
    }
    let families = gather();
    if accept.is_some_and(openmetrics::is_preferred) {
        text += &openmetrics::encode(&families);
        return (openmetrics::CONTENT_TYPE, text);
    }
    TextEncoder::new()
        .encode_utf8(&families, &mut text)
        .expect("the registry yields only named families that have series");
    (prometheus::TEXT_FORMAT, text)
}

/// The value of the series with exactly these labels, as a scrape would show it.
#[cfg(test)]
pub(super) fn scraped(series: &str) -> Option<f64> {
    let (_, text) = render(None);
    text.lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

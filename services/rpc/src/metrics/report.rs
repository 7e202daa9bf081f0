//! The figures of one scrape.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::histogram::{Histogram, Totals};

type Labels<'a> = &'a [(&'static str, &'a str)];

/// What sources write their figures to. Figures with the same name and labels are added up.
#[derive(Debug, Default)]
pub struct Report {
    counters: Families<u64>,
    gauges: Families<u64>,
    histograms: Families<Totals>,
}

#[derive(Debug, Default)]
struct Families<T>(BTreeMap<&'static str, Family<T>>);

#[derive(Debug)]
struct Family<T> {
    help: &'static str,
    series: BTreeMap<Vec<(&'static str, String)>, T>,
}

impl<T: Default> Families<T> {
    fn series(&mut self, name: &'static str, help: &'static str, labels: Labels) -> &mut T {
        let family = self.0.entry(name).or_insert_with(|| Family { help, series: BTreeMap::new() });
        family.series.entry(labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect()).or_default()
    }
}

impl Report {
    /// A figure that only rises. Its name ends in `_total`.
    pub fn counter(&mut self, name: &'static str, help: &'static str, labels: Labels, value: u64) {
        // The encoder puts the suffix back.
        *self.counters.series(name.trim_end_matches("_total"), help, labels) += value;
    }

    /// A figure that rises and falls: a count, a size or a `bool`.
    pub fn gauge(&mut self, name: &'static str, help: &'static str, labels: Labels, value: impl TryInto<u64>) {
        let total = self.gauges.series(name, help, labels);
        // The encoder takes only what fits a signed number.
        *total = total.saturating_add(value.try_into().unwrap_or(0)).min(i64::MAX.unsigned_abs());
    }

    /// Durations. The name ends in `_seconds`.
    pub fn histogram(&mut self, name: &'static str, help: &'static str, labels: Labels, histogram: &Histogram) {
        self.histograms.series(name, help, labels).add(histogram);
    }

    pub(super) fn into_text(self) -> String {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}

impl Collector for Report {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, family) in &self.counters.0 {
            let mut encoder = encoder.encode_descriptor(name, family.help, None, MetricType::Counter)?;
            for (labels, value) in &family.series {
                encoder.encode_family(labels)?.encode_counter::<NoLabelSet, _, u64>(value, None)?;
            }
        }
        for (name, family) in &self.gauges.0 {
            let mut encoder = encoder.encode_descriptor(name, family.help, None, MetricType::Gauge)?;
            for (labels, value) in &family.series {
                encoder.encode_family(labels)?.encode_gauge(value)?;
            }
        }
        for (name, family) in &self.histograms.0 {
            let mut encoder = encoder.encode_descriptor(name, family.help, None, MetricType::Histogram)?;
            for (labels, totals) in &family.series {
                let (seconds, count, buckets) = (totals.seconds(), totals.count(), totals.buckets());
                encoder.encode_family(labels)?.encode_histogram::<NoLabelSet>(seconds, count, &buckets, None)?;
            }
        }
        Ok(())
    }
}

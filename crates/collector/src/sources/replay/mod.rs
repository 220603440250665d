//! For the `many-cpus` benchmark: replays a process's samples as if a large machine took them.
//!
//! At the end it prints the CPU time that the collector took, and adds the kept samples as the
//! metric `recorded`, which has the true shares.

use std::time::Duration;

use anyhow::{Context as _, Result};
use farprof_capture::Moment;
use farprof_capture::perf::{Body, Record};
use farprof_sys::clock::{self, MILLISECOND, SECOND};
use farprof_wire::{LabelsId, Metric, Series, Unit};

use crate::cpu_time::cpu_clock::CpuClock;
use crate::perf::EventId;
use crate::perf::replay::Player;
use crate::sink::{Row, Sink};
use crate::source::{Context, End, MethodPart, Setup, Source};

const RECORDED_TIME: u64 = 4 * SECOND;
const REPLAYED_TIME: u64 = 5 * SECOND;
/// Samples are recorded this much faster than they are replayed, for the variety of their stacks.
const SPEED_UP: u32 = 8;

pub struct Replay {
    clock: CpuClock,
    player: Player,
    cpus: u32,
    /// The CPU time that was not spent on taking samples in. `None` once the replay is over.
    own_cpu: Option<u64>,
}

impl Replay {
    pub fn start(cpus: u32, setup: &mut Setup) -> Result<Self> {
        let clock = CpuClock::new(setup)?;
        setup.perf.speed_up(SPEED_UP);
        Ok(Self { clock, player: Player::default(), cpus, own_cpu: None })
    }
}

impl Source for Replay {
    fn method(&self) -> Option<MethodPart> {
        Some(self.clock.method())
    }

    /// The real samples are taken here, during set-up.
    fn attach(&mut self, pids: &[u32], cx: &mut Context) -> Result<()> {
        let stream = cx.perf.stream().context("the perf events are not open")?;
        stream.set_paused(false);
        for _ in 0..RECORDED_TIME / (10 * MILLISECOND) {
            std::thread::sleep(Duration::from_millis(10));
            self.player.keep_samples(stream);
        }
        stream.set_muted(self.clock.timer(), true);
        for pid in pids {
            cx.sink.processes().reread_maps(*pid);
        }
        self.player.take_over(stream, self.cpus, self.clock.frequency, self.clock.period_ns())?;
        self.own_cpu = clock::process_cpu(std::process::id());
        Ok(())
    }

    fn record(&mut self, record: &Record, _event: Option<EventId>, sink: &mut Sink) {
        if let Body::Sample(sample) = &record.body {
            self.clock.write(sample, record.at, LabelsId::default(), sink);
        }
    }

    /// It drains by itself, so that the samples are as fresh as if a kernel had written them during the wait.
    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        let (Some(own_cpu), Some(stream)) = (self.own_cpu, cx.perf.stream()) else { return };
        let before = clock::own_thread_cpu();
        self.player.fill(stream, cx.sink).expect("cannot write to a ring in memory");
        let own_cpu = own_cpu + clock::own_thread_cpu() - before;
        let began = cx.sink.now();
        cx.drain(self);
        cx.perf.end_turn(began, cx.sink);
        self.own_cpu = (cx.sink.now() < REPLAYED_TIME).then_some(own_cpu);
        if self.own_cpu.is_none() {
            eprintln!("{}", clock::process_cpu(std::process::id()).unwrap_or(own_cpu) - own_cpu);
        }
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        let metrics = vec![Metric::new("recorded", Unit::Count)];
        let series = cx.sink.add_series(Series { name: "recorded".into(), metrics, spans: false });
        let Some(stream) = cx.perf.stream() else { return };
        self.player.each_kept(stream, |record| {
            if let Body::Sample(sample) = &record.body {
                cx.sink.write_sample(
                    Row::new(series, Moment { time: 0, ..record.at }, LabelsId::default(), &[1]),
                    sample,
                );
            }
        });
    }
}

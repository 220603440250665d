//! What was recorded, and why anything was not.

use std::collections::BTreeSet;

use farprof_shm::gpu::Status;

use crate::sink::Sink;

/// Of the processes that are named in warnings.
const MAX_PROBLEMS: usize = 8;

#[derive(Default)]
pub struct Outcome {
    has_opencl: bool,
    cupti_version: Option<u64>,
    has_opencl_loader: bool,
    has_cuda_driver: bool,
    problems: BTreeSet<String>,
    dropped: u64,
    pub without_launch: u64,
    pub without_times: u64,
    pub is_unflushed: bool,
    pub has_lost_records: bool,
    pub has_stepped_aside: bool,
}

impl Outcome {
    pub fn saw_file(&mut self, path: &[u8]) {
        let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        self.has_opencl_loader |= name.starts_with(b"libOpenCL");
        self.has_cuda_driver |= name.starts_with(b"libcuda.so");
    }

    pub fn take(&mut self, status: Status, detail: u64, program: &str) {
        let problem = match status {
            Status::OpenClStarted => return self.has_opencl = true,
            Status::CudaStarted => return self.cupti_version = Some(detail),
            Status::CudaFlushed => return,
            Status::Dropped => return self.dropped = self.dropped.saturating_add(detail),
            Status::NoCupti => {
                "no CUPTI was found. Install the CUDA toolkit or the wheel nvidia-cuda-cupti, and \
                                if need be give its directory with --env LD_LIBRARY_PATH=DIR."
                    .to_owned()
            }
            Status::UnknownCupti => {
                format!(
                    "its CUPTI has version {detail}, which farprof does not know. It knows those of CUDA 12 and 13."
                )
            }
            Status::CuptiFailed => {
                format!(
                    "CUPTI failed to start, with error {detail}. Check that the driver is as new as CUPTI's release."
                )
            }
            Status::OtherSubscriber => {
                "it has a CUPTI subscriber of its own, such as torch.profiler, and CUPTI \
                                        serves only one. Work from before that began is recorded."
                    .to_owned()
            }
        };
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.insert(format!("The CUDA work of {program} is not recorded: {problem}"));
        }
    }

    pub fn method(&self) -> String {
        let cuda = self.cupti_version.map(|version| format!("CUPTI (version {version})"));
        let ways: Vec<_> =
            cuda.into_iter().chain(self.has_opencl.then(|| "an OpenCL layer".to_owned())).collect();
        match ways.is_empty() {
            true => "no GPU was traced".to_owned(),
            false => format!("every kernel and copy, through {}", ways.join(" and ")),
        }
    }

    /// Returns whether some work is missing.
    pub fn explain(&mut self, has_work: bool, sink: &mut Sink) -> bool {
        let (dropped, without_times) = (self.dropped, self.without_times);
        let losses = [
            (dropped > 0, format!("The driver dropped {dropped} records of GPU work.")),
            (without_times > 0, format!("{without_times} GPU commands are left out: they failed, or had not finished at the end.")),
            (self.is_unflushed, "A CUDA program was killed, or still ran at the end, so its last work is missing.".to_owned()),
            (self.has_lost_records, "The collector fell behind, so some GPU work is missing.".to_owned()),
            (
                self.has_stepped_aside,
                "The GPU work of some process is not recorded, since it has a seccomp filter, a sanitizer or a small \
                 `ulimit -v`."
                    .to_owned(),
            ),
            (
                self.has_opencl_loader && !self.has_opencl,
                "The program has an OpenCL loader, which never started farprof's layer. If it used OpenCL, give it \
                 ocl-icd 2.3 or a Khronos loader from 2021 on, with --env LD_LIBRARY_PATH=DIR."
                    .to_owned(),
            ),
        ];
        let losses = losses.into_iter().filter_map(|(holds, text)| holds.then_some(text));
        let warnings: Vec<_> = std::mem::take(&mut self.problems).into_iter().chain(losses).collect();
        let is_missing = !warnings.is_empty();
        if !has_work && !is_missing {
            sink.explain(match self.has_opencl || self.cupti_version.is_some() || self.has_cuda_driver {
                true => "The program loaded a GPU driver, but ran no kernel or copy on it.".to_owned(),
                false => "The program used no GPU: it loaded neither CUDA's driver nor OpenCL.".to_owned(),
            });
        }
        if !warnings.is_empty() {
            sink.warn(warnings.join(" "));
        }
        if self.without_launch > 0 {
            sink.warn_of_detail(format!(
                "{} pieces of GPU work have no stack, since their launches were not seen.",
                self.without_launch
            ));
        }
        is_missing
    }
}

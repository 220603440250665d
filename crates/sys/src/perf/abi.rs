//! The numbers and structures of `linux/perf_event.h`, which are the same on every architecture here.
//! No crate has them for 32-bit Arm.

pub const PERF_TYPE_HARDWARE: u32 = 0;
pub const PERF_TYPE_SOFTWARE: u32 = 1;
pub const PERF_TYPE_TRACEPOINT: u32 = 2;
pub const PERF_TYPE_HW_CACHE: u32 = 3;
pub const PERF_TYPE_RAW: u32 = 4;
pub const PERF_TYPE_BREAKPOINT: u32 = 5;

pub const PERF_COUNT_HW_CPU_CYCLES: u32 = 0;
pub const PERF_COUNT_HW_INSTRUCTIONS: u32 = 1;

pub const PERF_COUNT_SW_CPU_CLOCK: u32 = 0;
pub const PERF_COUNT_SW_TASK_CLOCK: u32 = 1;
pub const PERF_COUNT_SW_PAGE_FAULTS: u32 = 2;
pub const PERF_COUNT_SW_CONTEXT_SWITCHES: u32 = 3;
pub const PERF_COUNT_SW_CPU_MIGRATIONS: u32 = 4;
pub const PERF_COUNT_SW_PAGE_FAULTS_MIN: u32 = 5;
pub const PERF_COUNT_SW_PAGE_FAULTS_MAJ: u32 = 6;
pub const PERF_COUNT_SW_DUMMY: u32 = 9;
pub const PERF_COUNT_SW_BPF_OUTPUT: u32 = 10;

pub const PERF_FORMAT_TOTAL_TIME_ENABLED: u32 = 1;
pub const PERF_FORMAT_TOTAL_TIME_RUNNING: u32 = 2;
pub const PERF_FORMAT_ID: u32 = 4;
pub const PERF_FORMAT_LOST: u32 = 16;

pub const PERF_FLAG_PID_CGROUP: u32 = 4;
pub const HW_BREAKPOINT_X: u32 = 4;

pub const PERF_EVENT_IOC_ENABLE: u32 = 0x2400;
pub const PERF_EVENT_IOC_DISABLE: u32 = 0x2401;
pub const PERF_EVENT_IOC_SET_OUTPUT: u32 = 0x2405;

/// The start of a ring's first page.
#[repr(C)]
pub struct ControlPage {
    unused: [u64; 128],
    pub data_head: u64,
    pub data_tail: u64,
    data_extent: [u64; 2],
    pub aux_head: u64,
    pub aux_tail: u64,
    pub aux_offset: u64,
    pub aux_size: u64,
}

/// `perf_event_attr`.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Attr {
    pub type_: u32,
    pub size: u32,
    pub config: u64,
    /// Samples a second instead, after [`Self::set_freq`].
    pub sample_period: u64,
    pub sample_type: u64,
    pub read_format: u64,
    /// The one-bit fields, and `precise_ip`. Each has methods.
    pub flags: u64,
    pub wakeup_watermark: u32,
    pub bp_type: u32,
    /// Also a breakpoint's address, or that of a uprobe's path.
    pub config1: u64,
    /// Also a breakpoint's length, or a uprobe's offset.
    pub config2: u64,
    pub branch_sample_type: u64,
    pub sample_regs_user: u64,
    pub sample_stack_user: u32,
    pub clockid: i32,
    pub sample_regs_intr: u64,
    /// For AUX areas and signals.
    pub unused: [u64; 3],
    pub config3: u64,
}

const _: () = assert!(size_of::<Attr>() == 136);

macro_rules! flags {
    ($($get:ident $set:ident = $first_bit:literal, $mask:literal;)*) => {
        impl Attr {$(
            pub fn $get(&self) -> u64 {
                (self.flags >> $first_bit) & $mask
            }

            pub fn $set(&mut self, value: u64) {
                self.flags = self.flags & !($mask << $first_bit) | (value & $mask) << $first_bit;
            }
        )*}
    };
}

flags! {
    disabled set_disabled = 0, 1;
    inherit set_inherit = 1, 1;
    pinned set_pinned = 2, 1;
    exclude_user set_exclude_user = 4, 1;
    exclude_kernel set_exclude_kernel = 5, 1;
    exclude_hv set_exclude_hv = 6, 1;
    exclude_idle set_exclude_idle = 7, 1;
    mmap set_mmap = 8, 1;
    comm set_comm = 9, 1;
    freq set_freq = 10, 1;
    inherit_stat set_inherit_stat = 11, 1;
    enable_on_exec set_enable_on_exec = 12, 1;
    task set_task = 13, 1;
    watermark set_watermark = 14, 1;
    precise_ip set_precise_ip = 15, 3;
    mmap_data set_mmap_data = 17, 1;
    sample_id_all set_sample_id_all = 18, 1;
    exclude_guest set_exclude_guest = 20, 1;
    exclude_callchain_kernel set_exclude_callchain_kernel = 21, 1;
    exclude_callchain_user set_exclude_callchain_user = 22, 1;
    mmap2 set_mmap2 = 23, 1;
    comm_exec set_comm_exec = 24, 1;
    use_clockid set_use_clockid = 25, 1;
    context_switch set_context_switch = 26, 1;
    build_id set_build_id = 34, 1;
    remove_on_exec set_remove_on_exec = 36, 1;
}

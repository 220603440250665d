// What the server sends (see src/answers), and what the views have in common.

type Unit = "Count" | "Nanoseconds" | "Bytes";
type Metric = { name: string; unit: Unit };
type Value = string | number | null;
type Span = { begin: number; end: number };

type Session = {
  results: { name: string; stamp: { live: boolean } | null }[];
  collects: boolean;
  analyses: Analysis[] | null;
  collection: Collection | null;
};
type Analysis = { name: string; purpose: string; knobs: string[] };
type Collection = {
  state: "running" | "paused" | "finished" | "failed";
  result: number;
  number: number;
  log: string;
};

type About = {
  subject: string | null;
  metrics: Metric[];
  keys: { name: string; title: string; ofFrames: boolean }[];
  labels: string[];
  hosts: number;
  hasWaits: boolean;
  hasSpans: boolean;
  hasTopDown: boolean;
  hasCode: boolean;
  /** The keys that only waits have. */
  waitKeys: string[];
  warnings: string[];
  stamps: Session["results"][0]["stamp"][];
};

type Block =
  | { kind: "heading"; text: string }
  | { kind: "paragraph" | "command"; label: string; text: string }
  | { kind: "grid"; numbers: number; rows: string[][] };

type Column = { name: string | null; title: string };
type Line = { keys: Value[]; numbers: string[]; shares: [own: number, total: number] };
type Sheet = { keys: Column[]; numbers: Column[]; rows: Line[]; omitted: number; whole: string };
type Place = { depth: number; step: number; label: string | null; hasMore: boolean };
type Listing = { sheet: Sheet; notes: string[]; command: string };
type Rows = { start: number; end: number };
type BasicBlock = { rows: Rows; line: Line; isCold: boolean };
type Bracket = { rows: Rows; depth: number; name: string };

type Change = { before: number; after: number; noise: number };
type Graph = {
  metric: Metric;
  whole: number;
  pruned: boolean;
  deeper: boolean;
  estimated: boolean;
  inverted: boolean;
  found: string | null;
  names: [label: string, module: string | null][];
  name: number[];
  depth: number[];
  own: number[];
  total: number[];
  step: number[];
  change: Change[];
  sides: [before: string, after: string] | null;
};

type Gauge = { metric: Metric; host: string; pid: number; bins: (number | null)[] };
type Strip = {
  metric: Metric;
  window: Span;
  binNs: number;
  bins: number[];
  estimated: boolean;
  gauges: Gauge[];
  omittedGauges: number;
  marks: { time: number; name: string }[];
};
type Runs = [value: string | null, bins: number][];
type Lane = { bins: number[] | null; waits: Runs | null; tasks: Runs | null };

type ModuleFile = {
  path: string;
  buildId: string;
  level: string | null;
  found: string[];
  searched: string[];
  advice: string | null;
};
type WaitFrame = {
  function: string;
  module: string;
  "source-file": string | null;
  "source-line": number | null;
};
type Wait = { id: string; begin: number; length: number; frames: WaitFrame[]; depth: number };

type Histogram = { span: string; counts: number[]; slowerThan: number | null };
/** `tids` are of its own thread, and of those that held it up. */
type SlowSpan = { id: string; begin: number; length: number; tids: number[]; story: Block[] };
type GpuWork = {
  name: string;
  queue: string;
  tid: number;
  function: string;
  launch: number;
  begin: number;
  length: number;
};

type TreeNode = {
  node: string;
  level: number;
  parent: string | null;
  value: number | null;
  text: string;
  unit: string;
  "is-share": boolean;
  description: string | null;
  advice: string | null;
  unavailable: string | null;
};
type Tree = { processor: string; finding: string | null; nodes: TreeNode[] };

type Answers = {
  session: Session;
  about: About;
  choices: { sheet: Sheet };
  summary: { blocks: Block[]; command: string };
  flame: { graph: Graph; command: string };
  table: { sheet: Sheet; command: string };
  tree: { sheet: Sheet; places: Place[]; isCut: boolean; command: string };
  callers: { callers: Sheet; function: Sheet; callees: Sheet; command: string };
  listing: { source: Listing; assembly: Listing; blocks: BasicBlock[]; loops: Bracket[] };
  loops: { sheet: Sheet; names: string[]; command: string };
  modules: { sheet: Sheet; files: ModuleFile[][]; command: string };
  waits: { sheet: Sheet; waits: Wait[]; command: string };
  "span-lengths": { histograms: Histogram[]; edges: number[]; command: string };
  "slow-causes": { blocks: Block[] };
  "slow-flame": { graph: Graph };
  "slowest-spans": { sheet: Sheet; spans: SlowSpan[] };
  data: {
    sheet: Sheet;
    metric: string;
    findings: string[];
    lines: CacheLine[];
    omitted: number;
    command: string;
  };
  launches: { work: GpuWork[]; omitted: number; command: string };
  uarch: { tree: Tree; node: number; path: number[]; otherKinds: number; sheet: Sheet; command: string };
  overview: { strip: Strip; selected: Span };
  lanes: { lanes: Lane[]; strip: Strip | null; count: number; sheet: Sheet; command: string };
  changes: { sheet: Sheet; obstacles: string[]; notes: string[]; command: string };
  "changed-flame": { graph: Graph; command: string };
};

type LineUser = { cells: string[]; bytes: number[]; writes: boolean; tid: number };
type CacheLine = { name: string; text: string; sharing: string | null; users: LineUser[]; omitted: number };

type Trial = {
  analysis: string;
  ready: boolean;
  description: string | null;
  notes: string[];
  failure: string | null;
};
type Ability = { name: string; available: boolean; obstacle: { text: string; remedy: string } | null };
type Findings = {
  target: string;
  machine: { os: string; kernel: string; architecture: string; cpu_model: string; cpus: number };
  analyses: Trial[];
  abilities: Ability[];
};
type RunningProcess = {
  pid: number;
  name: string;
  command: string;
  user: string;
  cpu_percent: number;
  needs_sudo: boolean;
};

type Actions = {
  plan: { command: string };
  doctor: { findings: Findings; command: string };
  processes: { findings: { processes: RunningProcess[] } };
  start: { result: number };
  pause: { said: string };
  resume: { said: string };
  mark: { said: string };
  stop: { said: string };
};

/** Parameters of an address. Null and the empty text remove one. */
type Changes = Record<string, string | number | string[] | null>;

/** What a view has for one drawing of the page. */
type Context = {
  about: About;
  session: Session;
  /** Asks about the selected samples. It throws if the user has moved on before the answer comes. */
  ask<Name extends keyof Answers>(name: Name, changes?: Changes): Promise<Answers[Name]>;
};

type View = {
  element: HTMLElement;
  /** Draws the state in the address, and gives the command that prints the same. */
  update(context: Context): Promise<string>;
};

type SharedData = { summary: Block[]; selection: string; flame: Graph; inverted: Graph; table: Sheet };

// What the Python side sends. `_episodes.py`, `_catalogue.py` and `_report.py` make these.

interface Setup {
  isServed: boolean;
  /** The browser keeps marks and unsaved text under this name. */
  name: string;
  ticksFile: string;
  /** The label of each kind of suspect, and the meaning of each score. */
  kinds: Record<string, string>;
  scores: Record<string, string>;
  firstShown?: string | null;
  total?: number;
  viewCommand?: string;
  formulaStart?: string;
}

interface Evidence {
  kind: string;
  text: string;
  field?: string;
  dimension?: number;
  step?: number;
  last_step?: number;
  repeats?: string;
}

type TextMark = "newTask" | "note";

interface Marks {
  ticked?: boolean;
  newTask?: string;
  note?: string;
}

/** One episode in the table. Its other keys are columns. */
interface Row extends Marks {
  place: number;
  name: string;
  index: number;
  steps: number;
  source: string;
  task?: string;
  oldNote?: string;
  evidence: Evidence[];
  /** In a report, the cells that name it in a list. */
  entry?: (string | number | null)[];
  [column: string]: unknown;
}

interface Status {
  looked: number;
  total: number;
  isDone: boolean;
  problems: string[];
  fileProblem: string;
  command: string;
  commandRemark: string;
  refusal: string;
  headline?: string;
  remarks?: string;
  statistics?: string;
}

interface Field {
  name: string;
  role: string | null;
  names: string[] | null;
  type: "f4" | "f8" | "i8" | "u8";
  width: number;
  /** Those that are here, of `width`. */
  dimensions: number[];
  values: string;
  steps: string | null;
  isThinned: boolean;
  /** It holds the change of a time from the step before. */
  isInterval?: boolean;
}

interface Camera {
  name: string;
  size: [number, number] | null;
  remark?: string;
  scale?: [number, number];
  colours?: number[][] | null;
  /** A report has these frames, of `count`. */
  steps?: number[];
  frames?: string[];
  count?: number;
}

interface Texts {
  name: string;
  texts: string[];
  /** Each is a first step, and the number of its text. */
  runs: [number, number][];
  end: number | null;
}

interface Episode {
  fps: number | null;
  hasFiller: boolean;
  metadata?: string;
  texts: Texts[];
  fields: Field[];
  cameras: Camera[];
  notShown: string[];
}

/** A camera's file, and the step that it is from. */
interface Frame {
  file: Blob | null;
  step: number;
}

interface Frames {
  at(step: number): Promise<Frame[]>;
  prepare(step: number): void;
}

/** One dimension of a field. Without `steps`, it has a value for each from 0. */
interface Line {
  field: Field;
  dimension: number;
  label: string;
  values: ArrayLike<number | bigint>;
  steps: Int32Array | null;
}

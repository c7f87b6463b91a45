// Playing and seeking. Frames, texts, cursors and values change together, once all frames of a step are decoded.
import { framesOf } from "page/backends.js";
import { makeCameras } from "page/cameras.js";
import { button, make, messageOf, rounded, setText, sleep } from "page/dom.js";
import { Plots } from "page/plots.js";
import { makeTexts } from "page/texts.js";

const SCREEN_RATE = 60;
const SPEEDS = [0.1, 0.25, 0.5, 1, 2, 4, 8];
const PATIENCE_MILLISECONDS = 300;
let speed = 1; // It stays from one episode to the next.

export class Player {
  /** @param {Row} row @param {Episode} episode @param {(step: number, isPlaying: boolean) => void} onStep */
  constructor(row, episode, onStep) {
    const seek = (/** @type {number} */ step) => this.seek(step);
    this.last = row.steps - 1;
    this.fps = episode.fps;
    this.onStep = onStep;
    this.step = 0; // This is what is shown.
    this.wanted = 0; // This is what is on its way, while `isSought`.
    this.isSought = false;
    this.isPlaying = false;
    this.isBusy = false;
    this.isClosed = false;
    this.frames = framesOf(row, episode.cameras);
    this.cameras = makeCameras(episode.cameras);
    this.texts = makeTexts(episode.texts, row.steps, seek);
    this.plots = new Plots(episode.fields, this.last, seek);
    this.button = button("Play", () => this.setPlaying(!this.isPlaying), { id: "play", className: "primary" });
    const bounds = { min: "0", max: String(this.last), value: "0" };
    this.slider = make("input", { type: "range", ariaLabel: "Step", ...bounds });
    this.slider.oninput = () => this.seek(this.slider.valueAsNumber);
    this.slider.onpointerdown = () => {
      // A finger moves the slider as it lands. The browser cancels the touch if it turns out to scroll the page.
      const before = this.isSought ? this.wanted : this.step;
      this.slider.onpointercancel = () => {
        this.slider.value = String(before);
        this.seek(before);
      };
    };
    this.typed = make("input", { type: "number", id: "step", ariaLabel: "Go to step", ...bounds });
    this.typed.style.width = `${String(this.last).length + 3}ch`;
    this.typed.onfocus = () => this.setPlaying(false);
    this.typed.oninput = () =>
      Number.isFinite(this.typed.valueAsNumber) && this.seek(Math.round(this.typed.valueAsNumber));
    this.typed.onchange = () => Object.assign(this.typed, { value: this.isSought ? this.wanted : this.step });
    this.position = make("output", { id: "position", ariaLive: "off" });
    this.status = make("span", { id: "waiting", role: "status" });
    this.controls = this.makeControls();
  }

  makeControls() {
    const options = SPEEDS.map((own) => make("option", { value: String(own), selected: own === speed }, `${own}×`));
    const title = this.fps ? `${rounded(this.fps, 4)} steps a second` : "The rate is unknown.";
    const speeds = make("select", { ariaLabel: "Speed", title }, ...options);
    speeds.onchange = () => {
      speed = Number(speeds.value);
    };
    /** @param {string} label @param {string} meaning @param {() => void} press */
    const small = (label, meaning, press) => button(label, press, { ariaLabel: meaning, title: meaning });
    const stepping = [
      small("‹", "One step back", () => this.stepBy(-1)),
      small("›", "One step on", () => this.stepBy(1)),
    ];
    const zooming = [
      small("−", "Zoom out", () => this.plots.zoomBy(2)),
      small("+", "Zoom in, or drag across a plot", () => this.plots.zoomBy(0.5)),
    ];
    const [steps, zoom] = [stepping, zooming].map((own) => make("span", { className: "segments" }, ...own));
    const parts = [this.button, steps, this.slider, this.typed, this.position, speeds, zoom, this.status];
    return make("div", { className: "bar controls" }, ...parts);
  }

  /** @param {number} step */
  seek(step) {
    this.wanted = Math.max(0, Math.min(this.last, step));
    this.isSought = true;
    this.work();
  }

  /** @param {number} count */
  stepBy(count) {
    this.setPlaying(false);
    this.seek((this.isSought ? this.wanted : this.step) + count);
  }

  /** @param {boolean} isPlaying */
  setPlaying(isPlaying) {
    const hasStopped = this.isPlaying && !isPlaying;
    this.isPlaying = isPlaying;
    setText(this.button, isPlaying ? "Pause" : "Play");
    if (isPlaying) this.seek(this.isSought ? this.wanted : this.step >= this.last ? 0 : this.step);
    if (hasStopped) {
      this.plots.moveTo(this.step, false);
      this.onStep(this.step, false);
    }
  }

  close() {
    this.isClosed = true;
    this.plots.close();
  }

  /** @param {number} step */
  async decode(step) {
    const timer = setTimeout(() => setText(this.status, "Waiting for frames…"), PATIENCE_MILLISECONDS);
    try {
      const files = await this.frames.at(step);
      return await Promise.all(
        files.map(async ({ step, file }) => ({ step, picture: file && (await createImageBitmap(file)) })),
      );
    } finally {
      clearTimeout(timer);
      setText(this.status, "");
    }
  }

  /** @param {number} step @param {{step: number, picture: ImageBitmap | null}[]} pictures */
  show(step, pictures) {
    this.step = step;
    for (const [place, camera] of this.cameras.each.entries()) camera.show(pictures[place], step);
    for (const text of this.texts.each) text.show(step);
    this.plots.moveTo(step, this.isPlaying);
    if (!this.isSought) this.slider.value = String(step);
    if (document.activeElement !== this.typed) this.typed.value = String(step);
    this.position.textContent = `/ ${this.last}${this.fps ? ` · ${(step / this.fps).toFixed(2)} s` : ""}`;
    this.onStep(step, this.isPlaying);
  }

  /** One loop does all showing. If frames come late, playing waits for them. */
  async work() {
    if (this.isBusy) return;
    this.isBusy = true;
    try {
      for (let due = 0; !this.isClosed && (this.isSought || this.isPlaying); ) {
        const rate = speed * (this.fps ?? Math.min(SCREEN_RATE, Math.max(10, this.last / 10)));
        const stride = Math.ceil(rate / SCREEN_RATE); // No screen shows more frames than that.
        const isSought = this.isSought;
        const step = isSought ? this.wanted : Math.min(this.last, this.step + stride);
        const decoding = this.decode(step);
        if (this.isPlaying) this.frames.prepare(step);
        const pictures = await decoding;
        due = isSought ? performance.now() : Math.max(due + (1000 * stride) / rate, performance.now() - 200);
        while (!this.isSought && this.isPlaying && performance.now() < due) {
          await sleep(Math.min(50, due - performance.now()));
        }
        if (this.isClosed || (!isSought && (this.isSought || !this.isPlaying))) continue;
        if (step === this.wanted) this.isSought = false;
        this.show(step, pictures);
        if (step === this.last && !this.isSought) this.setPlaying(false);
        if (performance.now() - due > 50) await sleep(0); // While it catches up, the page must still answer.
      }
    } catch (error) {
      this.isSought = false;
      this.setPlaying(false);
      this.slider.value = String(this.step);
      setText(this.status, messageOf(error));
    }
    this.isBusy = false;
  }
}

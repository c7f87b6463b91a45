// Cameras, the slider and playing. Frames, cursors and values change together, once all frames of a step are decoded.
const SCREEN_RATE = 60;
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function makeCamera({ name }) {
  const [canvas, caption] = [make("canvas", { role: "img", ariaLabel: `A frame of ${name}` }), make("figcaption", {}, name)];
  const button = make("button", { ariaLabel: `Enlarge ${name}`, onclick: () => (button.ariaPressed = element.classList.toggle("enlarged")) }, canvas);
  const element = make("figure", {}, button, caption);
  const show = ({ picture, step }, wanted) => {
    if (picture && (canvas.width !== picture.width || canvas.height !== picture.height)) Object.assign(canvas, { width: picture.width, height: picture.height });
    canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
    if (picture) canvas.getContext("2d").drawImage(picture, 0, 0);
    picture?.close();
    canvas.className = `${canvas.width < 200 ? "coarse" : ""} ${step === wanted ? "" : "stale"}`;
    const which = !picture ? `no frame at step ${wanted}` : step === wanted ? `step ${step}` : `step ${step}, as this file lacks step ${wanted}`;
    caption.textContent = `${name}, ${which}`;
  };
  return { element, name, show };
}

class Player {
  constructor(row, episode) {
    this.last = row.steps - 1;
    this.rate = episode.fps ?? Math.max(10, this.last / 10);
    this.step = this.wanted = 0; // The first is what is shown, and the second what is on its way.
    this.isPlaying = this.isBusy = this.isClosed = false;
    this.frames = backend.frames(row, episode.cameras);
    this.cameras = episode.cameras.map(makeCamera);
    this.plots = groupLines(episode.fields).map((group) => makePlot(group, this.last, (step) => this.seek(step)));
    this.slider = make("input", { type: "range", min: 0, max: this.last, value: 0, ariaLabel: "Step", oninput: () => this.seek(+this.slider.value) });
    this.button = make("button", { id: "play", onclick: () => this.setPlaying(!this.isPlaying) }, "Play");
    this.position = make("output", { id: "step", ariaLive: "off" });
    const stepper = (label, title, by) => make("button", { ariaLabel: title, title, onclick: () => this.stepBy(by) }, label);
    const rate = make("span", { className: "quiet" }, episode.fps ? `${+episode.fps.toPrecision(4)} a second` : "rate unknown");
    this.controls = make("div", { className: "bar" }, this.button, this.slider, stepper("◂", "One step back", -1), stepper("▸", "One step on", 1), this.position, rate);
    this.seek(0);
  }

  seek(step) {
    this.wanted = Math.max(0, Math.min(this.last, step));
    this.isSought = true;
    this.work();
  }

  stepBy(count) {
    this.setPlaying(false);
    this.seek((this.isSought ? this.wanted : this.step) + count);
  }

  setPlaying(isPlaying) {
    this.isPlaying = isPlaying;
    this.button.textContent = isPlaying ? "Pause" : "Play";
    if (isPlaying) this.seek(this.step >= this.last ? 0 : this.isSought ? this.wanted : this.step);
  }

  close() {
    this.isClosed = true;
  }

  async decode(step) {
    const files = await this.frames.at(step);
    return Promise.all(files.map(async (own) => ({ step: own.step, picture: own.file && (await createImageBitmap(own.file)) })));
  }

  show(step, pictures) {
    this.step = step;
    this.cameras.forEach((camera, place) => camera.show(pictures[place], step));
    for (const plot of this.plots) plot.moveTo(step);
    this.position.textContent = `${step} / ${this.last}`;
    if (!this.isSought) this.slider.value = step;
  }

  // One loop does all showing. If frames come late, playing waits for them, and leaves none out.
  async work() {
    if (this.isBusy) return;
    this.isBusy = true;
    const stride = Math.ceil(this.rate / SCREEN_RATE); // No screen shows more frames than that.
    try {
      for (let due = 0; !this.isClosed && (this.isSought || this.isPlaying); due += (1000 * stride) / this.rate) {
        const isSought = this.isSought;
        const step = isSought ? this.wanted : Math.min(this.last, this.step + stride);
        const decoding = this.decode(step);
        if (this.isPlaying) this.frames.prepare(step);
        const pictures = await decoding;
        due = isSought ? performance.now() : Math.max(due, performance.now() - 200);
        while (!this.isSought && this.isPlaying && performance.now() < due) await sleep(Math.min(50, due - performance.now()));
        if (this.isClosed || (!isSought && (this.isSought || !this.isPlaying))) continue;
        if (step === this.wanted) this.isSought = false;
        this.show(step, pictures);
        if (step === this.last && !this.isSought) this.setPlaying(false);
        if (performance.now() - due > 50) await sleep(0); // While it catches up, the page must still answer.
      }
    } catch (error) {
      this.isSought = false;
      this.setPlaying(false);
      showProblem(error.message);
    }
    this.isBusy = false;
  }
}

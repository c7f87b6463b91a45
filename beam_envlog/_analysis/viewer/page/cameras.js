// An episode's cameras. Each says how its picture differs from what is stored.
import { make, rounded, setText } from "page/dom.js";

/** @type {string | null} It stays enlarged from one episode to the next. */
let enlarged = null;

/** @param {Camera} camera */
function scaleOf({ scale, colours }) {
  if (!scale) return [];
  const ramp = make("span", { className: "ramp" });
  ramp.style.background = `linear-gradient(to right, ${colours?.map((own) => `rgb(${own})`) ?? "black, white"})`;
  const title = colours ? "One scale for the whole episode. Black has no value." : "One scale for the whole episode.";
  return [make("span", { className: "scale", title }, rounded(scale[0], 4), ramp, rounded(scale[1], 4))];
}

/** @param {Camera} camera @param {() => void} onclick */
function makeCamera(camera, onclick) {
  const { name, size, remark } = camera;
  const canvas = make("canvas", { role: "img", ariaLabel: `A frame of ${name}` });
  const words = make("span", {}, name);
  const enlarger = make("button", { type: "button", ariaLabel: `Enlarge ${name}`, onclick }, canvas);
  enlarger.style.aspectRatio = (size ?? [4, 3]).join(" / ");
  const element = make("figure", {}, enlarger, make("figcaption", {}, words, ...scaleOf(camera)));

  /** @param {{picture: ImageBitmap | null, step: number}} frame @param {number} wanted */
  function show({ picture, step }, wanted) {
    if (picture && (canvas.width !== picture.width || canvas.height !== picture.height)) {
      Object.assign(canvas, { width: picture.width, height: picture.height });
    }
    const context = canvas.getContext("2d");
    context?.clearRect(0, 0, canvas.width, canvas.height);
    if (picture) context?.drawImage(picture, 0, 0);
    canvas.className = canvas.width < 200 ? "coarse" : "";
    const isShrunk = picture && size && picture.width < size[0];
    const parts = [
      name,
      !picture ? `no frame at step ${wanted}` : camera.steps ? `the frame of step ${step}` : `step ${step}`,
      isShrunk && `${picture.width}×${picture.height} of ${size.join("×")}`,
      remark,
    ];
    setText(words, parts.filter(Boolean).join(", "));
    picture?.close();
  }
  return { element, enlarger, name, show };
}

/** @param {Camera[]} cameras */
export function makeCameras(cameras) {
  const each = cameras.map((camera) =>
    makeCamera(camera, () => {
      enlarged = enlarged === camera.name ? null : camera.name;
      arrange();
    }),
  );
  const element = make(
    "div",
    { className: `cameras ${each.length > 2 ? "many" : ""}` },
    ...each.map((own) => own.element),
  );
  function arrange() {
    for (const own of each) {
      own.element.classList.toggle("enlarged", own.name === enlarged);
      own.enlarger.ariaPressed = String(own.name === enlarged);
    }
  }
  arrange();
  return { element, each };
}

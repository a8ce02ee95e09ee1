// Appended to a report. Uses the page as a reader would, and leaves what it saw in #probe.
(() => {
  const text = (selector) => [...document.querySelectorAll(selector)].map((element) => element.textContent);
  const [chart, boxes] = ["bytes", "map"].map((id) => document.getElementById(id));
  const point = (canvas, type, across, down) => {
    const { x, y, width, height } = canvas.getBoundingClientRect();
    canvas.dispatchEvent(new PointerEvent(type, { pointerId: 1, clientX: x + across * width, clientY: y + down * height }));
    return text("#tip")[0];
  };
  const pixels = (canvas, colour) => {
    const all = new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer);
    const wanted = new Uint32Array(new Uint8Array([...colour, 255]).buffer)[0];
    return all.reduce((sum, pixel) => sum + (pixel === wanted), 0);
  };
  const seen = {
    failure: text("#failure")[0],
    note: text("#map-note")[0],
    legend: text(".legend span"),
    peak: [...document.querySelectorAll("#peak tr")].map((row) => [...row.cells].map((cell) => cell.textContent)),
    answer: text("#verdict, .answer p, .answer td"),
    recorded: pixels(chart, [0x7b, 0x3f, 0xb0]),
    alarm: pixels(chart, [0xc6, 0x28, 0x28]),
    injected: document.querySelectorAll("img, b").length,
    live: pixels(chart, [0x2f, 0x6f, 0xb7]),
    pending: pixels(chart, [0xe0, 0x8a, 0x00]),
    streams: STREAM_COLOURS.slice(0, 2).map((colour) =>
      [1, 1.12, 0.9].reduce((sum, light) => sum + pixels(boxes, new Uint8ClampedArray(colour.map((part) => part * light))), 0)),
    box: point(boxes, "pointermove", 0.9, 0.5),
    before: point(chart, "pointermove", 0.9, 0.5),
  };
  point(chart, "pointerdown", 0.1, 0.5);
  point(chart, "pointerup", 0.2, 0.5);
  seen.zoomed = point(chart, "pointermove", 0.9, 0.5);
  document.getElementById("reset").click();
  seen.after = point(chart, "pointermove", 0.9, 0.5);
  const result = document.body.appendChild(document.createElement("pre"));
  result.id = "probe";
  result.textContent = [...new TextEncoder().encode(JSON.stringify(seen))].join(" ");
})();

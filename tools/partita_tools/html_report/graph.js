// The graph view: nested groups, each laid out independently by dagre.
// Text from the model reaches the page only as `textContent` and `title`.

const COLOURS = ["#2b6fd6", "#e07b00", "#1d9a6c", "#b04fc4", "#d63a4a", "#0f9bb0", "#8a6d1f"];
const IDLE_COLOUR = "#9aa3b1";
const NODE = { width: 150, height: 40 };
const FOLDED = { width: 230, height: 64 };
const HEADING = 26, MARGIN = 14, MAX_INITIAL_BOXES = 120;

const model = JSON.parse(document.getElementById("data").textContent);
const nodes = model.nodes;
const viewport = document.getElementById("viewport"), canvas = document.getElementById("canvas");
const groups = [];

function createElement(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** Return [item, count] pairs, most frequent first. */
function countOccurrences(items) {
  const counts = new Map();
  for (const item of items) counts.set(item, (counts.get(item) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]);
}

const executedNodes = nodes.filter((node) => node.isExecuted);
const locations = countOccurrences(executedNodes.map((node) => node.location)).map(([name]) => name);

function applyColour(target, location) {
  const rank = locations.indexOf(location);
  target.style.setProperty("--colour", rank < 0 ? IDLE_COLOUR : COLOURS[rank % COLOURS.length]);
  return target;
}

function linkGroup(group) {
  groups.push(group);
  group.edges = new Map();
  group.members = group.members.map((member, id) =>
    Object.assign(member.members ? linkGroup(member) : nodes[member], { parent: group, id }));
  group.nodes = group.members.flatMap((member) => member.nodes ?? [member]);
  return group;
}

/** Return the item and its enclosing groups, outermost first. */
function getAncestry(item) {
  return item.parent ? [...getAncestry(item.parent), item] : [item];
}

/** Add the edge to the innermost group that contains both ends, between two of its members. */
function addEdge(source, target) {
  const from = getAncestry(source), to = getAncestry(target);
  const splitLevel = from.findIndex((item, level) => item !== to[level]);
  if (!from.slice(splitLevel).some((item) => item.isDetached)) {
    const ends = [from[splitLevel].id, to[splitLevel].id];
    from[splitLevel].parent.edges.set(String(ends), ends);
  }
}

const root = linkGroup({ members: model.members, isOpen: true });
for (const node of nodes) node.targets = [];
for (const node of nodes) {
  node.sources = node.sources.map((index) => nodes[index]);
  for (const source of node.sources) {
    source.targets.push(node);
    addEdge(source, node);
  }
}

function setSize(item, box, { width, height }) {
  Object.assign(box.style, { width: `${width}px`, height: `${height}px` });
  return Object.assign(item, { box, width, height });
}

function drawNode(node) {
  const box = applyColour(createElement("button", node.isExecuted ? "box node" : "box node idle"), node.location);
  const name = node.name.length > 20 ? `\u2026${node.name.slice(-19)}` : node.name;
  box.append(createElement("span", "main", node.operator), createElement("span", "minor", name));
  box.title = node.name;
  box.onclick = () => selectNode(node);
  setSize(node, box, NODE);
}

function drawGroup(group) {
  const locationCounts = countOccurrences(group.nodes.map((node) => node.location));
  const [location] = locationCounts.find(([location]) => locations.includes(location)) ?? [];
  const count = `${group.nodes.length} node${group.nodes.length === 1 ? "" : "s"}`;
  const title = createElement("span", "main", `${group.isOpen ? "\u25be" : "\u25b8"} ${group.title}, ${count}`);
  const button = createElement("button", group.isOpen ? "heading" : "box folded");
  button.append(title);
  button.setAttribute("aria-expanded", Boolean(group.isOpen));
  button.onclick = () => toggleGroup(group);
  if (group.isOpen) {
    const box = applyColour(createElement("div", "box unfolded"), location);
    box.append(button);
    return setSize(group, box, layOutGroup(group, box));
  }
  const operators = countOccurrences(group.nodes.map((node) => node.operator)).slice(0, 4);
  const bar = createElement("div", "shares");
  for (const [location, nodeCount] of locationCounts) {
    bar.appendChild(applyColour(createElement("i", ""), location)).style.flex = nodeCount;
  }
  button.append(
    createElement("span", "minor", locationCounts.map(([location]) => location).join(", ")),
    createElement("span", "minor", operators.map(([name, n]) => `${n} ${name}`).join(", ")),
    bar);
  setSize(group, applyColour(button, location), FOLDED);
}

/** Lay out the group's members and edges in `box`, and return the required size. */
function layOutGroup(group, box) {
  const graph = new dagre.graphlib.Graph().setGraph({ nodesep: 16, ranksep: 24, edgesep: 8 });
  for (const member of group.members) {
    if (!member.box) (member.members ? drawGroup : drawNode)(member);
    graph.setNode(member.id, { width: member.width, height: member.height });
  }
  for (const [from, to] of group.edges.values()) graph.setEdge(from, to, {});
  // Members without an edge would form one very wide row, so they are stacked in columns.
  const isolated = group.members.filter((member) => !graph.nodeEdges(member.id).length);
  isolated.slice(4).forEach((member, n) => graph.setEdge(isolated[n].id, member.id, { hidden: true }));
  if (group.members.length) dagre.layout(graph);

  const lines = graph.edges().map((edge) => graph.edge(edge)).filter((edge) => !edge.hidden);
  const corners = group.members.map((member) => graph.node(member.id)).flatMap((at) =>
    [-0.5, 0.5].map((side) => ({ x: at.x + side * at.width, y: at.y + side * at.height })));
  const points = [...corners, ...lines.flatMap((line) => line.points)];
  const [xs, ys] = ["x", "y"].map((axis) => points.map((point) => point[axis]));
  const span = Math.max(...xs) - Math.min(...xs);
  const width = Math.max(span + 2 * MARGIN, FOLDED.width);
  const dx = (width - span) / 2 - Math.min(...xs), dy = HEADING + 4 - Math.min(...ys);

  const svg = box.appendChild(document.createElementNS("http://www.w3.org/2000/svg", "svg"));
  for (const line of lines) {
    const path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
    path.setAttribute("d", `M${line.points.map(({ x, y }) => `${x + dx} ${y + dy}`).join("L")}`);
  }
  for (const member of group.members) {
    const { x, y } = graph.node(member.id);
    member.box.style.left = `${x + dx - member.width / 2}px`;
    member.box.style.top = `${y + dy - member.height / 2}px`;
    box.append(member.box);
  }
  return { width, height: Math.max(0, Math.max(...ys) + dy) + MARGIN };
}

/** Invalidate the layout of only the group and its ancestors. */
function setOpen(group, isOpen) {
  if (group === root || Boolean(group.isOpen) === isOpen) return;
  group.isOpen = isOpen;
  for (const item of getAncestry(group)) item.box = null;
}

function drawGraph() {
  if (!root.box) {
    canvas.replaceChildren();
    setSize(root, canvas, layOutGroup(root, canvas));
  }
  updateHighlights();
}

/** Keep the clicked group at its screen position, as far as scrolling allows. */
function toggleGroup(group) {
  const oldRect = group.box.getBoundingClientRect();
  setOpen(group, !group.isOpen);
  drawGraph();
  const newRect = group.box.getBoundingClientRect();
  viewport.scrollBy((newRect.left + newRect.right - oldRect.left - oldRect.right) / 2, newRect.top - oldRect.top);
  (group.isOpen ? group.box.firstChild : group.box).focus({ preventScroll: true });
}

function revealNode(node) {
  for (const group of getAncestry(node.parent)) setOpen(group, true);
  drawGraph();
  node.box.scrollIntoView({ block: "center", inline: "center" });
}

/** Expand as many whole levels as fit in MAX_INITIAL_BOXES boxes. */
function unfoldFirstLevels() {
  for (let level = [root], boxes = root.members.length; level.length; ) {
    level = level.flatMap((group) => group.members).filter((item) => item.members && !item.isDetached);
    boxes += level.reduce((sum, group) => sum + group.members.length, 0);
    if (boxes > MAX_INITIAL_BOXES) return;
    for (const group of level) setOpen(group, true);
  }
}

let scale = 1;

/** Zoom around the window coordinates `x`, `y`. */
function setZoom(requestedScale, x = viewport.offsetLeft + viewport.clientWidth / 2, y = innerHeight / 2) {
  const oldRect = canvas.getBoundingClientRect();
  canvas.style.zoom = scale = Math.min(2, Math.max(0.1, requestedScale));
  const newRect = canvas.getBoundingClientRect(), growth = newRect.width / oldRect.width;
  viewport.scrollBy(
    newRect.left + (x - oldRect.left) * growth - x, newRect.top + (y - oldRect.top) * growth - y);
}

viewport.addEventListener("wheel", (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  setZoom(scale * Math.exp(-event.deltaY / 300), event.clientX, event.clientY);
}, { passive: false });

let isDragged = false;
viewport.onpointermove = (event) => {
  if (event.buttons === 1 && isDragged) viewport.scrollBy(-event.movementX, -event.movementY);
};
viewport.onpointerdown = (event) => {
  const isOnScrollBar = event.target === viewport &&
    (event.offsetX >= viewport.clientWidth || event.offsetY >= viewport.clientHeight);
  isDragged = event.pointerType === "mouse" && !isOnScrollBar;
};

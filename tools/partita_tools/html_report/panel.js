// The side panel and the buttons: search, details, legend and reasons.

const MAX_ENTRIES = 200;
const getById = (id) => document.getElementById(id);
const getRefusals = (node) => node.refusals.map(([provider, reason]) => `${provider}: ${reason}`);

let found = new Set(), selected = null;

function createEntry(text, location, onclick) {
  return Object.assign(applyColour(createElement("button", "entry", text), location), { onclick });
}

function createNodeEntry(node) {
  return createEntry(`${node.name} (${node.operator})`, node.location, () => {
    selectNode(node);
    revealNode(node);
  });
}

function createList(items, makeEntry) {
  const box = createElement("div", "list");
  box.append(...items.slice(0, MAX_ENTRIES).map(makeEntry));
  if (items.length > MAX_ENTRIES) box.append(createElement("p", "", `and ${items.length - MAX_ENTRIES} more`));
  return box;
}

/** Mark the matching nodes, and the collapsed groups that contain one. */
function updateHighlights() {
  for (const item of [...nodes, ...groups]) {
    const containsNode = (test) => !item.isOpen && (item.nodes ?? [item]).some(test);
    item.box?.classList.toggle("found", containsNode((node) => found.has(node)));
    item.box?.classList.toggle("selected", containsNode((node) => node === selected));
  }
}

function selectNode(node) {
  selected = node;
  const line = (text) => createElement("p", "", text);
  const createSection = (title, items, makeEntry) =>
    items.length ? [createElement("h3", "", title), createList(items, makeEntry)] : [];
  const status = node.isExecuted ? `on ${node.location}, in region ${node.region}` : `is ${node.location}`;
  getById("details").replaceChildren(
    createElement("h2", "", node.name),
    line(`${node.operator} ${status}`),
    ...createSection("Refused by", getRefusals(node), line),
    ...createSection("Inputs", node.inputs, line),
    ...createSection("Outputs", node.outputs, line),
    ...createSection("Comes after", node.sources, createNodeEntry),
    ...createSection("Comes before", node.targets, createNodeEntry));
  updateHighlights();
}

/** List the nodes that pass `test`. A falsy `test` clears the results. */
function findNodes(test) {
  const matches = test ? nodes.filter(test) : [];
  found = new Set(matches);
  const parts = [createElement("h2", "", `${matches.length} found`), createList(matches, createNodeEntry)];
  getById("results").replaceChildren(...(test ? parts : []));
  updateHighlights();
}

/** List the nodes' labels. Clicking one finds its nodes. */
function renderSummary(id, title, getLabels) {
  const counts = countOccurrences(nodes.flatMap(getLabels));
  const makeEntry = ([label, count]) => createEntry(`${count} \u00d7 ${label}`, label, () => {
    getById("search").value = "";
    findNodes((node) => getLabels(node).includes(label));
  });
  if (counts.length) getById(id).append(createElement("h2", "", title), createList(counts, makeEntry));
}

function setAllOpen(isOpen) {
  for (const group of groups) setOpen(group, isOpen);
  drawGraph();
  viewport.scrollTo((viewport.scrollWidth - viewport.clientWidth) / 2, 0);
}

for (const node of nodes) {
  const words = [node.name, node.operator, node.location, ...node.outputs, ...getRefusals(node)];
  node.text = words.join("\n").toLowerCase();
}
getById("search").oninput = ({ target }) => {
  const text = target.value.trim().toLowerCase();
  findNodes(text && ((node) => node.text.includes(text)));
};
getById("search").onkeydown = ({ key }) => {
  const matches = [...found];
  if (key !== "Enter" || !matches.length) return;
  selectNode(matches[(matches.indexOf(selected) + 1) % matches.length]);
  revealNode(selected);
};
getById("unfold").onclick = () => setAllOpen(true);
getById("fold").onclick = () => setAllOpen(false);
getById("zoom-in").onclick = () => setZoom(scale * 1.25);
getById("zoom-out").onclick = () => setZoom(scale / 1.25);
getById("fit").onclick = () =>
  setZoom(Math.min(1, viewport.clientWidth / root.width, viewport.clientHeight / root.height));

renderSummary("legend", "Where nodes run", (node) => [node.location]);
renderSummary("reasons", "Refusals", getRefusals);
unfoldFirstLevels();
drawGraph();
viewport.scrollTo((viewport.scrollWidth - viewport.clientWidth) / 2, 0);

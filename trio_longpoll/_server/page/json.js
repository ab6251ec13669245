// Values, kept as the text that the server sent. JSON.parse would round a 64-bit id, turn 1.0
// into 1, and move members with names such as "80" to the front.

// The index after the string that opens at `start`.
function endOfString(json, start) {
  let at = start + 1;
  while (at < json.length && json[at] !== '"') at += json[at] === "\\" ? 2 : 1;
  return at + 1;
}

// The index of the comma or bracket that follows the value at `start`.
function endOfValue(json, start) {
  let at = start;
  for (let depth = 0; at < json.length; ) {
    const character = json[at];
    if (character === "{" || character === "[") depth += 1;
    else if (character === "}" || character === "]") depth -= 1;
    if (depth < 0 || (depth === 0 && character === ",")) break;
    at = character === '"' ? endOfString(json, at) : at + 1;
  }
  return at;
}

// The members of an object, each value still as JSON.
function membersOf(json) {
  const members = new Map();
  for (let at = json.indexOf('"'); at >= 0; at = json.indexOf('"', at)) {
    const colon = json.indexOf(":", endOfString(json, at));
    const end = endOfValue(json, colon + 1);
    members.set(JSON.parse(json.slice(at, colon)), json.slice(colon + 1, end));
    at = end;
  }
  return members;
}

// A batch of the protocol, whose `changed` is a Map from key to { json, snapshotId }.
function parseBatch(line) {
  const batch = { changed: new Map() };
  for (const [name, json] of membersOf(line)) {
    if (name !== "changed") batch[name] = JSON.parse(json);
    else for (const [key, update] of membersOf(json)) {
      const fields = membersOf(update);
      batch.changed.set(key, { json: fields.get("value"), snapshotId: JSON.parse(fields.get("snapshot_id")) });
    }
  }
  return batch;
}

// A page of the history, in whose entries `old` and `new` are Maps from key to JSON.
function parseHistory(json) {
  const page = JSON.parse(json);
  const list = membersOf(json).get("entries").trim();
  let end = 0;
  for (const entry of page.entries) {
    const fields = membersOf(list.slice(end + 1, (end = endOfValue(list, end + 1))));
    for (const side of ["old", "new"]) entry[side] = membersOf(fields.get(side));
  }
  return page;
}

// JSON laid out as `trio-longpoll get` prints it. It stops once it is longer than `limit`.
function indented(json, limit) {
  let text = "";
  let depth = 0;
  const newLine = (step) => `\n${"  ".repeat((depth += step))}`;
  for (let at = 0; at < json.length && text.length <= limit; ) {
    const isEmpty = json.startsWith("{}", at) || json.startsWith("[]", at);
    const token = json.slice(at, json[at] === '"' ? endOfString(json, at) : at + (isEmpty ? 2 : 1));
    at += token.length;
    if (token === "{" || token === "[") text += token + newLine(1);
    else if (token === "}" || token === "]") text += newLine(-1) + token;
    else if (token === ",") text += token + newLine(0);
    else if (token === ":") text += ": ";
    else text += token[0] === '"' ? printable(token) : token.trim();
  }
  return text;
}

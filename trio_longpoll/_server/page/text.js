// Putting numbers, times and other people's text into words.

const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const rate = (value) => value.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 });
const time = (seconds) => (seconds < 1 ? `${rate(1000 * seconds)} ms` : `${rate(seconds)} s`);

// Never 0% or 100% for what is only close to it.
function percent(share) {
  if (share === 0 || share === 1 || (share >= 0.1 && share <= 0.99)) return `${Math.round(100 * share)}%`;
  const near = Math.min(Math.max(share, 0.0001), 0.9999);
  return `${Number((100 * near).toFixed(share >= 0.01 && share < 0.1 ? 1 : 2))}%`;
}

function duration(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86_400)} days`;
}

// What cannot be seen, or would reorder its neighbours, is written as a JSON escape, except where
// ordinary text has it. The commands' `printable` follows the same rules.
const EMOJI = String.raw`\u2190-\u2bff\u{1f000}-\u{1faff}`;
const JOINING = String.raw`\u0600-\u0dff\u1780-\u18af${EMOJI}`; // Arabic, Indic and other such scripts.
const ORDINARY = [
  String.raw`\u{1f3f4}\u{e0067}\u{e0062}[\u{e0061}-\u{e007a}]{3}\u{e007f}`, // Such as Wales's flag.
  String.raw`(?<=[${JOINING}])\ufe0f?[\u200c\u200d](?=[${JOINING}])`,
  String.raw`(?<=[\xa9\xae\u203c-\u3299${EMOJI}])[\ufe0e\ufe0f]|\ufe0f\u20e3`,
  String.raw`[ \xa0\u2009\u202f\u3000\u{1f000}-\u{1faff}]`,
];
const UNSEEN = new RegExp(String.raw`(${ORDINARY.join("|")})|[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]`, "gu");
const escaped = (text) => text.replace(/[^]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);
const printable = (text) => text.replace(UNSEEN, (found, ordinary) => ordinary ?? escaped(found));
// In a key or an id, no other space may pass for " ".
const printableName = (text) => printable(text).replace(/[^\S ]/g, escaped);

// A filter ignores case and accents, however those were typed.
const folded = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
const filterOf = (input) => folded(input.value.trim());

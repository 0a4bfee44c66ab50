// Runs the theme's own search, and then puts two kinds of hit first: the reference of a Python
// name, and the fix for an error message. The theme matches each word alone, as a prefix, so it
// takes `quantize_int8` for `quantize`, and cannot tell a message from any page with its words.

// The kinds of message that the page and the theme's worker exchange.
const SETUP = 0;
const QUERY = 2;
const RESULT = 3;

const HEADING_WEIGHT = 3; // a phrase counts for more in an error's heading than in its text
const MIN_ERROR_SCORE = 6; // three words in a row from a heading

let names = [];
let errors = [];
const queries = []; // those that wait for their results, oldest first

function wordsOf(text) {
  return text.match(/[\p{L}\p{N}_]+/gu) ?? [];
}

function withoutMarkup(html) {
  return html.replace(/<[^>]+>|&#?\w+;/g, " ");
}

function wordPairsOf(text) {
  const words = wordsOf(text.toLowerCase());
  return new Set(words.slice(1).map((word, place) => `${words[place]} ${word}`));
}

function countShared(some, others) {
  return [...some].filter((item) => others.has(item)).length;
}

function readIndex(sections) {
  // A public name's anchor is PACKAGE.NAME, on the page api/PACKAGE.html.
  const publicName = /^api\/(?<package>.+)\.html#\k<package>\.(?<name>\w+)$/;
  names = sections.flatMap(({ location }) => {
    const match = publicName.exec(location);
    return match ? [{ location, name: match.groups.name }] : [];
  });
  errors = sections
    .filter(({ location }) => location.startsWith("docs/troubleshooting.html#"))
    .map(({ location, title, text }) => ({
      location,
      heading: wordPairsOf(withoutMarkup(title)),
      text: wordPairsOf(withoutMarkup(text)),
    }));
}

// Takes `build_engine`, `build_engine()` and `nbhelpers.build_engine`.
function referenceFor(query) {
  const wanted = query.trim().replace(/^nbhelpers\.(\w+\.)?|\(\)$/g, "");
  const exact = names.find(({ name }) => name === wanted);
  return exact ?? names.find(({ name }) => name.toLowerCase() === wanted.toLowerCase());
}

function fixFor(query) {
  const pairs = wordPairsOf(query);
  const scored = errors.map(({ location, heading, text }) => {
    const inHeading = countShared(heading, pairs);
    const score = HEADING_WEIGHT * inHeading + countShared(text, pairs);
    return { location, score, isWholeHeading: inHeading > 0 && inHeading === heading.size };
  });
  const likely = scored.filter((each) => each.isWholeHeading || each.score >= MIN_ERROR_SCORE);
  likely.sort((a, b) => b.isWholeHeading - a.isWholeHeading || b.score - a.score);
  return likely[0];
}

// `pages` has a list of hits for each page. The theme shows each list's highest score.
function moveToTop(pages, location) {
  const isWanted = (hit) => hit.location === location;
  const page = pages.find((hits) => hits.some(isWanted));
  if (page) {
    page.find(isWanted).score = pages[0][0].score + 1;
    page.sort((a, b) => b.score - a.score);
    pages.sort((a, b) => b[0].score - a[0].score);
  }
}

// This listener is added first, so it sees each message before the theme's does.
addEventListener("message", ({ data: message }) => {
  if (message.type === SETUP) {
    readIndex(message.data.docs);
  } else if (message.type === QUERY) {
    queries.push(message.data);
    // The theme reads punctuation as operators: "--range" would mean "without range".
    message.data = wordsOf(message.data).join(" ");
  }
});

const reply = postMessage.bind(self);
self.postMessage = (message) => {
  if (message.type === RESULT) {
    const query = queries.shift();
    const best = referenceFor(query) ?? fixFor(query);
    if (best) {
      moveToTop(message.data.items, best.location);
    }
  }
  reply(message);
};

// The theme's worker has a hash in its name, so pages.py passes that on after our own address.
importScripts(`assets/javascripts/workers/${location.search.slice(1)}`);

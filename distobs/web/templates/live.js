// Keeps the overview up to date in place, and makes every page say when it is out of date. Pages work without it.
(() => {
  "use strict";
  const { root, refresh } = document.body.dataset;
  const PATIENCE_MS = 10000, OLD_MS = 60000, STATUS_MS = 3000, SLOW_MS = 10000, HELD_MS = 40000;
  const byId = (id) => document.getElementById(id);
  const clock = (time) => new Date(time).toLocaleTimeString();
  let { run, attempt } = document.body.dataset;
  let shownAt = Date.now(), paused = false, timer, latest = 0;
  let ended = document.body.dataset.ended, heardAt = Date.now();  // how the job has ended, if it has; and when that was said
  let last;  // what the server said when the job was over

  // Changes only what differs, so that focus, selection, scrolling and open details stay as they are.
  function morph(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    const key = (node) => `${node.nodeName}#${node.id || ""}`;
    const spare = new Map();
    for (const child of [...old.childNodes].reverse()) {
      if (!spare.has(key(child))) spare.set(key(child), []);
      spare.get(key(child)).push(child);
    }
    const pairs = [...fresh.childNodes].map((child) => [spare.get(key(child))?.pop(), child]);
    for (const unused of spare.values()) unused.forEach((child) => child.remove());
    let next = old.firstChild;
    for (const [kept, child] of pairs) {
      if (kept) morph(kept, child);
      // An element that is moved loses its focus, so the text before it is moved instead, when its turn comes.
      if (kept && (kept === next || (next instanceof Text && kept === next.nextElementSibling))) next = kept.nextSibling;
      else old.insertBefore(kept || child, next);
    }
  }

  function paragraph(kind, text) {
    return Object.assign(document.createElement("p"), { className: kind, textContent: text });
  }

  function fill(id, children) {
    const fresh = byId(id).cloneNode();
    fresh.append(...children);
    morph(byId(id), fresh);
  }

  function tell(kind, text, offersReload) {
    const notice = paragraph(kind, text);
    if (offersReload) notice.append(" ", Object.assign(document.createElement("a"), { href: "", textContent: "Reload" }));
    fill("connection", text ? [notice] : []);
    document.body.classList.toggle("offline", kind === "lost");
  }

  function showPage(text) {
    const fresh = new DOMParser().parseFromString(text, "text/html"), focused = document.activeElement;
    const parts = ["standing", "siblings", "caveats", "main"].map((id) => [byId(id), fresh.getElementById(id)]);
    if (parts.some(([, part]) => !part)) throw new Error("another server answers");
    parts.forEach(([old, part]) => morph(old, part));
    if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
    Object.assign(document.body.dataset, fresh.body.dataset);
    ({ run, attempt, ended } = fresh.body.dataset);
    document.title = fresh.title;
    shownAt = Date.now();
    tell("", "");
  }

  function showStatus(status) {
    run ??= status.run_id;
    attempt ??= String(status.attempt);
    if (run !== status.run_id) {
      const before = ended ? `${ended}. ` : "";
      return tell("stale", `${before}Another run answers at this address now.`, true);
    }
    ended = status.ended;
    if (ended) document.querySelectorAll("[data-once-ended]").forEach((each) => (each.textContent = each.dataset.onceEnded));
    fill("caveats", status.caveats.map((caveat) => paragraph(caveat.kind, caveat.text)));
    const badge = document.querySelector("#standing .badge");
    if (badge) Object.assign(badge, { className: `badge ${status.standing}`, textContent: status.standing });
    if (attempt !== String(status.attempt)) tell("stale", "The job has restarted since this page was made.", true);
    else if (paused) tell("old", `Paused. This is the job as of ${clock(shownAt)}.`);
    else if (Date.now() - shownAt > OLD_MS) tell("old", `This page shows the job as of ${clock(shownAt)}.`, true);
    else tell("", "");
  }

  // The server no longer answers.
  function showGone() {
    if (last?.overview && refresh && !paused) {
      showPage(last.overview);
      last.overview = "";
    }
    const asOf = `This page shows it as of ${clock(shownAt)}.`;
    if (!last && !ended) {
      return tell("lost", `The connection is lost: distobs no longer answers, and has not said that the job ended. ${asOf} ` +
        `On the job's node, "distobs doctor" says what became of it.`);
    }
    fill("caveats", []);  // "5 s ago" would stay there for good
    tell(ended ? "ended" : "lost", `${last?.farewell ?? ended}. distobs last answered at ${clock(heardAt)}. ` +
      `${refresh && !paused ? "" : `${asOf} `}For more, run "distobs doctor ${run}" or "distobs report ${run}".`);
  }

  // The server holds one request until the job is over. A browser opens only six connections to a server, so the newest
  // of the job's tabs asks for all of them.
  const tabs = new BroadcastChannel(`distobs ${new URL(root, location.href)}`), born = Date.now() + Math.random();
  let asking, othersAskUntil = 0;

  async function awaitEnd() {
    if (asking || last || Date.now() < othersAskUntil) return;
    const own = (asking = new AbortController());
    try {
      let reply;
      do {
        tabs.postMessage({ asks: born });
        reply = await fetch(`${root}api/v1/status/last`, { signal: own.signal });
      } while (reply.status === 204);
      if (reply.ok) {
        const said = await reply.json();
        tabs.postMessage({ said });
        hearEnd(said);
      }
    } catch {
      // The next update says what is wrong, or else asks again.
    }
    if (asking === own) asking = undefined;
  }

  function stopAsking() {
    asking?.abort();
    asking = undefined;
  }

  function hearEnd(said) {
    if (said.run_id !== (run ?? said.run_id)) return;
    latest++;  // an answer that is still on its way is older
    if (said.ended && !ended && refresh && !paused) showPage(said.overview);
    showStatus(said);
    last = said;
    heardAt = Date.now();
    clearTimeout(timer);
    timer = setTimeout(update, STATUS_MS);
  }

  tabs.onmessage = ({ data }) => {
    if (data.said) return hearEnd(data.said);
    if (asking && data.asks < born) return;
    othersAskUntil = data.asks ? Date.now() + HELD_MS : 0;
    data.asks ? stopAsking() : awaitEnd();
  };
  addEventListener("pagehide", () => {
    if (asking) tabs.postMessage({});
    stopAsking();
  });

  async function update(whole = refresh && !paused) {
    clearTimeout(timer);
    const turn = ++latest;
    let pause = whole ? 1000 * document.body.dataset.refresh : STATUS_MS;
    try {
      const options = { headers: { "X-Distobs-Refresh": "1" }, signal: AbortSignal.timeout(PATIENCE_MS) };
      const reply = await fetch(whole ? location.href : `${root}api/v1/status`, options);
      const text = await reply.text();
      if (turn !== latest) return;
      if (reply.ok) {
        whole ? showPage(text) : showStatus(JSON.parse(text));
        if (last && (!ended || last.run_id !== run)) last = undefined;
        if (last) last.overview = paused ? last.overview : "";
        heardAt = Date.now();
        awaitEnd();
      } else if (!text.startsWith("distobs: ")) throw new Error("a proxy answers");
      else tell("lost", `${text.split("\n")[0]} This is the job as of ${clock(shownAt)}.`, true);
    } catch {
      if (turn !== latest) return;
      pause = Math.max(pause, STATUS_MS);
      showGone();
    }
    timer = setTimeout(update, document.hidden ? Math.max(pause, SLOW_MS) : pause);
  }

  // The map is one stop for Tab, however many ranks it has. The arrows move within it.
  function moveInMap(event) {
    const cells = [...event.target.closest(".map").querySelectorAll("a[href]")], at = cells.indexOf(event.target);
    if (event.key === "Tab") return cells.at(event.shiftKey ? 0 : -1).focus({ preventScroll: true });
    const vertical = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const place = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: cells.length - 1 }[event.key];
    if (!vertical && place === undefined) return;
    event.preventDefault();
    (vertical ? nearest(cells, event.target, vertical) : cells[place])?.focus();
  }

  function nearest(cells, from, direction) {
    const origin = from.getBoundingClientRect();
    let best, least = Infinity;
    for (const cell of cells) {
      const box = cell.getBoundingClientRect(), ahead = (box.top - origin.top) * direction;
      const distance = ahead + 2 * Math.abs(box.left - origin.left);
      if (ahead > origin.height / 2 && distance < least) [best, least] = [cell, distance];
    }
    return best;
  }

  const menu = document.querySelector(".menu");
  document.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.target.matches(".map a")) moveInMap(event);
    if (event.key === "Escape" && menu.open) {
      menu.open = false;
      menu.firstElementChild.focus();
    }
  });
  document.addEventListener("click", (event) => {
    if (!menu.contains(event.target)) menu.open = false;
    const choice = event.target.closest(".choice a");
    if (!choice || !refresh || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    history.replaceState(null, "", choice.href);
    update(true);
  });
  document.addEventListener("visibilitychange", () => document.hidden || update());
  if (refresh) {
    byId("pause").hidden = false;
    byId("pause").addEventListener("click", () => {
      paused = !paused;
      byId("pause").textContent = paused ? "Resume" : "Pause";
      update();
    });
  }
  timer = setTimeout(update, refresh ? 1000 * refresh : STATUS_MS);
  awaitEnd();
})();

// Keeps the page current by fetching it again. The server writes all the HTML, so names are escaped in one place.
"use strict";

const PAUSE_MS = 1000;
const PATIENCE_MS = 8000;

function adopt(fresh) {
  document.title = fresh.title;
  document.getElementById("as-of").textContent = fresh.getElementById("as-of").textContent;
  for (const section of fresh.querySelectorAll("main > section")) {
    const shown = document.getElementById(section.id);
    if (!shown.isEqualNode(section)) replace(shown, section);
  }
}

// The reader keeps their place: the link that had the focus, and how far a wide table was scrolled.
function replace(shown, section) {
  const focused = shown.contains(document.activeElement) && document.activeElement.href;
  const scrolled = shown.querySelector(".scroll")?.scrollLeft ?? 0;
  shown.replaceWith(section);
  section.querySelector(".scroll")?.scrollTo(scrolled, 0);
  [...section.querySelectorAll("a")].find((link) => link.href === focused)?.focus({ preventScroll: true });
}

async function refresh() {
  const started = performance.now();
  if (!document.hidden) {
    let answered = false;
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
      if (response.ok) {
        adopt(new DOMParser().parseFromString(await response.text(), "text/html"));
        answered = true;
      }
    } catch {
      // Refused, cut off or too slow: the notice covers all three.
    }
    document.getElementById("silence").hidden = answered;
    document.body.classList.toggle("stale", !answered);
  }
  // A server that is slow to answer is busy with a job, and is asked less often.
  setTimeout(refresh, PAUSE_MS + Math.min(4 * (performance.now() - started), PATIENCE_MS));
}

setTimeout(refresh, PAUSE_MS);

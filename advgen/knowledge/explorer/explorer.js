"use strict";

const ontology = JSON.parse(document.getElementById("ontology").textContent);
const byId = (id) => document.getElementById(id);
const picker = byId("picker");

// Children are appended as nodes or as text, never as markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// What is picked, as facts: option ids, and details such as norm.l2.
function picked() {
  const ids = [...picker.querySelectorAll("input:checked")].map((input) => input.value);
  const details = ontology.details.filter(({ key, owner }) => ids.includes(owner) && byId(key).value);
  return [...ids, ...details.map(({ key }) => byId(key).value)];
}

function findings(facts) {
  return ontology.rules.flatMap((rule) => {
    if (rule.unless.some((id) => facts.includes(id))) return [];
    const firsts = facts.filter((id) => rule.given.includes(id));
    return firsts.flatMap((first, place) =>
      facts
        .filter((second) => rule.against.includes(second))
        .filter((second) => !(firsts.slice(0, place + 1).includes(second) && rule.against.includes(first)))
        .map((second) => ({ rule, first, second })));
  });
}

function factsOf(dimension, facts) {
  const ids = dimension.options.map(({ id }) => id);
  const keys = ontology.details.filter(({ owner }) => ids.includes(owner)).map(({ key }) => key);
  return facts.filter((fact) => ids.includes(fact) || keys.includes(fact.split(".")[0]));
}

const closer = (a, b) => a.needs.length - b.needs.length || a.distance - b.distance;

function matches(facts) {
  const rows = ontology.dimensions.map((each) => each.table[factsOf(each, facts).sort().join(" ")]);
  const fit = (attack, setting) => {
    const judgements = rows.map((row, place) => ontology.judgements[row[setting.columns[place]]]);
    return {
      attack,
      setting,
      needs: judgements.map(({ need }) => need).filter(Boolean),
      notStated: ontology.dimensions.filter((_, place) => !judgements[place].is_stated),
      distance: judgements.reduce((sum, { distance }) => sum + distance, 0),
    };
  };
  return ontology.attacks
    .map((attack) => attack.settings.map((setting) => fit(attack, setting)).sort(closer)[0])
    .sort(closer);
}

function specText(facts) {
  const spelt = ({ id, name }) => {
    const detail = ontology.details.find(({ owner }) => owner === id);
    const stated = detail && facts.find((fact) => fact.startsWith(`${detail.key}.`));
    return stated ? `{${name}: {${stated.replace(".", ": ")}}}` : name;
  };
  const lines = ontology.dimensions.flatMap((dimension) => {
    const chosen = dimension.options.filter(({ id }) => facts.includes(id)).map(spelt);
    const value = chosen.length > 1 ? `[${chosen.join(", ")}]` : chosen[0];
    return value ? [`${dimension.name}: ${value}\n`] : [];
  });
  return lines.join("") || "{}  # every dimension is open\n";
}

function findingItem({ rule, first, second }) {
  const [culprit, other] = [second, first].map((id) => element("code", {}, id.replace(".", ": ")));
  const [className, verb] = rule.is_error ? ["error", "contradicts"] : ["warning", "is odd with"];
  return element("li", { className }, culprit, ` ${verb} `, other, `: ${rule.reason}`);
}

function attackItem({ attack, setting, needs, notStated }) {
  const link = attack.url ? { href: attack.url, target: "_blank", rel: "noreferrer" } : {};
  const silence = notStated.map(({ name }) => name).join(", ");
  return element("li", {},
    element(attack.url ? "a" : "span", { className: "name", title: attack.title, ...link }, attack.name),
    element("span", { className: "note" }, `${attack.year}, ${setting.task}, ${setting.access}`),
    setting.preset && element("code", { className: "preset" }, `attack: ${setting.preset}`),
    needs.length && element("span", { className: "needs" }, `needs ${needs.join(", and ")}`),
    silence && element("span", { className: "note" }, `not stated: ${silence}`),
    element("p", { className: "note" }, attack.summary));
}

function showAttacks(facts) {
  const sought = byId("search").value.trim().toLowerCase();
  const found = matches(facts).filter(({ attack }) =>
    [attack.name, attack.title, ...attack.aliases].some((text) => text.toLowerCase().includes(sought)));
  const lists = { fitting: "Published attacks that fit", near: "Near misses", far: "Further away" };
  Object.entries(lists).forEach(([id, title], misses) => {
    const listed = found.filter(({ needs }) => Math.min(needs.length, 2) === misses);
    byId(id).querySelector("summary").textContent = `${title}: ${listed.length || "none"}`;
    byId(id).querySelector("ol").replaceChildren(...listed.map(attackItem));
    byId(id).open ||= Boolean(sought);
  });
}

function update() {
  const facts = picked();
  const found = findings(facts);
  const isValid = !found.some(({ rule }) => rule.is_error);
  for (const input of picker.querySelectorAll("input")) {
    const clashes = findings([...new Set([...facts, input.value])]).some(
      ({ rule, first, second }) => rule.is_error && [first, second].includes(input.value));
    input.parentElement.classList.toggle("clashes", clashes);
  }
  for (const { key, owner } of ontology.details) byId(key).hidden = !facts.includes(owner);
  byId("verdict").textContent = isValid ? "The spec is valid" : "The spec contradicts itself";
  byId("verdict").className = isValid ? "" : "error";
  byId("findings").replaceChildren(...found.map(findingItem));
  byId("spec").textContent = specText(facts);
  byId("download").href = `data:application/yaml,${encodeURIComponent(specText(facts))}`;
  byId("next").hidden = byId("attacks").hidden = !isValid;
  if (isValid) showAttacks(facts);
}

function fieldset({ name, definition, options }) {
  const chips = options.flatMap((option) => {
    const input = element("input", { type: "checkbox", name, value: option.id });
    const selects = ontology.details.filter(({ owner }) => owner === option.id).map(({ key, values }) =>
      element("select", { id: key, ariaLabel: key }, new Option(`any ${key}`, ""),
        ...values.map((value) => new Option(value, `${key}.${value}`))));
    return [element("label", { title: option.definition }, input, option.name), ...selects];
  });
  const legend = element("legend", {}, element("b", {}, name), " ", element("span", {}, definition));
  return element("fieldset", {}, legend, ...chips);
}

function show(facts) {
  const task = facts.find((fact) => fact.startsWith("task."));
  for (const input of picker.querySelectorAll("input")) {
    input.checked = input.name === "task" ? input.value === task : facts.includes(input.value);
  }
  for (const select of picker.querySelectorAll("select")) {
    select.value = [...select.options].find(({ value }) => facts.includes(value))?.value ?? "";
  }
  update();
}

// The address holds the picks, so that a link shows the same threat model.
const restore = () => show(location.hash.slice(1).split(","));

// Browsers drop changes of address that come too fast, so the page does not read it back.
function remember(facts) {
  show(facts);
  history.replaceState(null, "", `#${facts.join(",")}`);
}

byId("dimensions").append(...ontology.dimensions.map(fieldset));
picker.addEventListener("change", ({ target }) => {
  const replaces = (fact) => target.name === "task" && fact.startsWith("task.") && fact !== target.value;
  remember(picked().filter((fact) => !replaces(fact)));
});
picker.addEventListener("reset", () => remember([]));
byId("search").addEventListener("input", update);
addEventListener("hashchange", restore);
restore();

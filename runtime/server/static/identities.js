/**
 * @file Following classes and domains through renames and joins, whoever makes them.
 *
 * Requests name a class, and an unknown name creates one. A name that the page holds must therefore follow its id.
 */

import { buildRouteUrl, state, subscribeToState, updateState } from "./state.js";

// For each kind, the id that each name had when it was last in use.
const idsByName = { classes: new Map(), domains: new Map() };

function findNameById(kind, id) {
  return state.identities[kind].find(({ ids }) => ids.includes(id))?.name;
}

/** Return the current name of the class that was last called `label`, or undefined if that class is gone. */
export function getCurrentLabel(label) {
  return findNameById("classes", idsByName.classes.get(label));
}

/** A selected class or domain. It remembers its own id, so that it also follows the undo of a join. */
class Selection {
  #kind;
  #name;
  #id;

  constructor(kind) {
    this.#kind = kind;
  }

  /** Return the current name of the selected `name`. A new or a removed name is returned unchanged. */
  followName(name) {
    const isSameSelection = name === this.#name;
    const currentName = isSameSelection ? findNameById(this.#kind, this.#id) : undefined;
    if (currentName === undefined) {
      const identity = state.identities[this.#kind].find((entry) => entry.name === name);
      if (identity || !isSameSelection) this.#id = identity?.ids[0];
    }
    this.#name = currentName ?? name;
    return this.#name;
  }
}

function followStateField(field, kind) {
  const selection = new Selection(kind);
  subscribeToState(["identities", field], () => {
    const name = selection.followName(state[field]);
    if (name !== state[field]) updateState({ [field]: name });
  });
}

function followRouteParameter(parameter, kind) {
  const selection = new Selection(kind);
  subscribeToState(["identities", "route"], () => {
    const name = selection.followName(state.route.get(parameter));
    if (name === state.route.get(parameter)) return;
    const route = new URLSearchParams(state.route);
    route.set(parameter, name);
    history.replaceState(null, "", buildRouteUrl(route));
    updateState({ route });
  });
}

/** Keep the target class, the target domain and the open detail view up to date. Call this before the views. */
export function initializeIdentities() {
  subscribeToState(["identities"], () => {
    for (const [kind, identities] of Object.entries(state.identities)) {
      for (const { name, ids } of identities) idsByName[kind].set(name, ids[0]);
    }
  });
  followStateField("targetLabel", "classes");
  followStateField("targetDomain", "domains");
  followRouteParameter("class", "classes");
  followRouteParameter("domain", "domains");
}

// The statistics of a batch's rows. They are those of `ax results`, worked out here so that they follow each new row.

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export const isFinished = (row) => row.error != null || row.phase === 'Completed' || row.phase === 'Failed';

/** Returns the name under which an attempt is counted in the legend. */
export function outcomeOf(row) {
  if (row.error != null) return 'error';
  if (row.score != null) return row.score >= 1 ? 'passed' : row.score > 0 ? 'partial' : 'zero';
  if (isFinished(row)) return row.phase.toLowerCase();
  return row.task ? 'running' : 'pending';
}

/** The reason of an attempt in which nothing broke, and which did not pass. */
export const LOW_SCORE = 'LowScore';

/** Returns why an attempt failed, or null. An agent that failed may still have a score. */
export function reasonOf(row) {
  if (row.error != null && row.verifier) return 'VerifierError';
  if (row.phase === 'Failed') return row.reason ?? 'Error';
  if (row.error != null) return 'NotGraded';
  return row.score != null && row.score < 1 ? LOW_SCORE : null;
}

/** Returns the mean of independent values, and its standard error, which needs two of them. */
function meanAndError(values) {
  const { length } = values;
  const mean = length ? sum(values) / length : null;
  return { mean, error: length > 1 ? Math.sqrt(sum(values.map((value) => (value - mean) ** 2)) / (length - 1) / length) : null };
}

/** Returns, for each k from 1, the mean of 1 - C(n - c, k) / C(n, k) over the cases that have k scores. */
function passAt(cases) {
  const estimates = [];
  for (const { scores } of cases) {
    const failures = scores.filter((score) => score < 1).length;
    for (let drawn = 0, nonePasses = 1; drawn < scores.length; drawn++) {
      nonePasses *= Math.max(0, failures - drawn) / (scores.length - drawn);
      estimates[drawn] ??= { total: 0, cases: 0 };
      estimates[drawn].total += 1 - nonePasses;
      estimates[drawn].cases++;
    }
  }
  return estimates.map(({ total, cases }) => total / cases);
}

/** Groups rows, which come case by case, into cases, and adds them up. `low` and `high` are the ends of the scale. */
export function summarise(rows) {
  const table = { rows, cases: [], outcomes: {}, reasons: new Map(), low: 0, high: 1, seconds: 0, tokens: 0, cost: null, unpriced: 0 };
  for (const row of rows) {
    if (table.cases.at(-1)?.index !== row.index) {
      table.cases.push({ index: row.index, id: row.id, name: row.id ?? String(row.index), rows: [], scores: [], seconds: 0, cost: 0 });
    }
    const [own, outcome, reason] = [table.cases.at(-1), outcomeOf(row), reasonOf(row)];
    own.rows.push(row);
    table.outcomes[outcome] = (table.outcomes[outcome] ?? 0) + 1;
    if (reason) (table.reasons.get(reason) ?? table.reasons.set(reason, []).get(reason)).push(row);
    for (const totals of [own, table]) {
      totals.seconds += row.seconds ?? 0;
      if (row.costUSD != null) totals.cost += row.costUSD;
    }
    table.tokens += row.promptTokens + row.completionTokens;
    if (row.modelCalls > 0 && row.costUSD == null) table.unpriced++;
    if (row.score == null) continue;
    own.scores.push(row.score);
    [table.low, table.high] = [Math.min(table.low, row.score), Math.max(table.high, row.score)];
  }
  const scored = table.cases.filter(({ scores }) => scores.length > 0);
  for (const own of scored) own.mean = sum(own.scores) / own.scores.length;
  return { ...table, scored, ...meanAndError(scored.map(({ mean }) => mean)), passAt: passAt(scored) };
}

/** Pairs the cases that have a score in both tables, by their ids or else by their records. */
export function compare(before, after) {
  const byId = before.scored[0]?.id != null && after.scored[0]?.id != null;
  const keyOf = (own) => (byId ? own.id : own.rows[0].digest);
  const earlier = Map.groupBy(before.scored.toReversed(), keyOf);
  const pairs = after.scored.map((own) => ({ before: earlier.get(keyOf(own))?.pop(), after: own })).filter((pair) => pair.before);
  for (const pair of pairs) pair.change = pair.after.mean - pair.before.mean;
  // The same scores in another order may have a sum that differs in its last bit.
  const moved = (sign) => pairs.filter(({ change }) => sign * change > 1e-12).sort((a, b) => sign * (b.change - a.change));
  const [gained, lost] = [moved(1), moved(-1)];
  return {
    gained, lost, paired: pairs.length,
    unchanged: pairs.length - gained.length - lost.length,
    unmatched: before.scored.length + after.scored.length - 2 * pairs.length,
    ...meanAndError(pairs.map(({ change }) => change)),
  };
}

// Loads a dashboard's JSON into Grafana's libraries, and says what they would show. It draws nothing.
// Grafana's application is not on npm, so this file does its wiring, and `window.backend` stands for its server.
const { data, runtime, scenes, rxjs, PrometheusDatasource } = grafana;
const theme = data.createTheme();
let scene, board, source, urlSync;
let requestsUnderWay = 0;

function interpolate(text, scopedVars, format) {
  return scenes.sceneGraph.interpolate(scene, text, scopedVars, format);
}

async function fetchFromBackend({ url, params, data: body }) {
  requestsUnderWay += 1;
  try {
    return { status: 200, data: await window.backend(url, JSON.stringify({ ...params, ...body })) };
  } finally {
    requestsUnderWay -= 1;
  }
}

function connect(settings) {
  runtime.setAppEvents(new data.EventBusSrv());
  runtime.setTemplateSrv({ replace: interpolate, containsTemplate: (text) => /\$/.test(text), getVariables: () => [] });
  runtime.setBackendSrv({ fetch: (request) => rxjs.from(fetchFromBackend(request)) });
  const find = (reference) => (interpolate(reference?.uid ?? reference) === settings.uid ? settings : undefined);
  source = new PrometheusDatasource(settings);
  runtime.setDataSourceSrv({
    getList: ({ pluginId }) => (pluginId === settings.type ? [settings] : []),
    getInstanceSettings: find,
    get: async (reference) => (find(reference) ? source : Promise.reject(new Error("no such data source"))),
  });
  runtime.setRunRequest((from, request, query = (each) => from.query(each)) =>
    rxjs.from(query(request)).pipe(
      rxjs.map((reply) => {
        const isAnnotation = (frame) => frame.meta?.dataTopic === data.DataTopic.Annotations;
        return {
          state: reply.error ? "Error" : "Done",
          error: reply.error,
          series: reply.data.filter((frame) => !isAnnotation(frame)),
          annotations: reply.data.filter(isAnnotation),
          request,
          timeRange: request.range,
        };
      }),
    ),
  );
  data.standardTransformersRegistry.setInit(() =>
    [...new Set(Object.values(data.standardTransformers))].map((each) => ({ ...each, transformation: () => each })),
  );
}

const isNumber = (field) => field.type === data.FieldType.number;
const fieldOptions = new data.FieldConfigOptionsRegistry(() =>
  [
    ["unit", data.stringOverrideProcessor],
    ["decimals", data.numberOverrideProcessor, isNumber],
    ["min", data.numberOverrideProcessor, isNumber],
    ["max", data.numberOverrideProcessor, isNumber],
    ["noValue", data.stringOverrideProcessor],
    ["color", data.identityOverrideProcessor],
    ["links", data.dataLinksOverrideProcessor],
    ["mappings", data.valueMappingsOverrideProcessor],
    ["thresholds", data.thresholdsOverrideProcessor],
  ].map(([id, process, shouldApply = () => true]) => ({ id, path: id, name: id, process, shouldApply })),
);

function variableOf(json) {
  const common = { name: json.name, hide: json.hide, skipUrlSync: json.skipUrlSync };
  if (json.type === "textbox") return new scenes.TextBoxVariable({ ...common, value: json.current?.value ?? json.query });
  const { includeAll, allValue, regex, allowCustomValue } = json;
  const current = { value: json.current?.value ?? "", text: json.current?.text ?? "" };
  const choice = { ...common, ...current, includeAll, allValue, regex, allowCustomValue, isMulti: json.multi };
  if (json.type === "datasource") return new scenes.DataSourceVariable({ ...choice, pluginId: json.query });
  if (json.type !== "query") throw new Error(`the tests do not know variables of type ${json.type}`);
  const { query, datasource, refresh, sort } = json;
  return new scenes.QueryVariable({ ...choice, query, datasource, refresh, sort, defaultToAll: includeAll });
}

async function until(condition) {
  do await new Promise((resolve) => setTimeout(resolve, 5));
  while (!condition());
}

// Waits for every variable, and gives its value and its options.
async function variables() {
  const set = scene.state.$variables;
  await until(() => !requestsUnderWay && !set.state.variables.some((each) => set.isVariableLoadingOrWaitingToUpdate(each)));
  return Object.fromEntries(
    set.state.variables.map(({ state }) => {
      if (state.error) throw new Error(`the variable ${state.name} has failed: ${state.error.message ?? state.error}`);
      return [state.name, { value: state.value, options: (state.options ?? []).map((option) => option.value) }];
    }),
  );
}

let close = () => {};

function openDashboard(json, search) {
  close();
  board = json;
  runtime.locationService.replace({ search });
  scene = new scenes.EmbeddedScene({
    $timeRange: new scenes.SceneTimeRange({ ...json.time, timeZone: "utc" }),
    $variables: new scenes.SceneVariableSet({ variables: json.templating.list.map(variableOf) }),
    body: new scenes.SceneCanvasText({ text: "" }),
  });
  urlSync = new scenes.UrlSyncManager();
  urlSync.initSync(scene);
  const deactivations = [scene, ...scene.state.$variables.state.variables].map((each) => each.activate());
  close = () => {
    urlSync.cleanUp(scene);
    deactivations.reverse().forEach((deactivate) => deactivate());
  };
  return variables();
}

function typeInto(name, text) {
  const variable = scenes.sceneGraph.lookupVariable(name, scene);
  if (variable instanceof scenes.TextBoxVariable) variable.setValue(text);
  else variable.changeValueTo(text, text, true);
  return variables();
}

function refresh() {
  scene.state.$timeRange.onRefresh();
  return variables();
}

function dashboardLinks() {
  return Object.fromEntries(board.links.filter((link) => link.url).map((link) => [link.title, interpolate(link.url)]));
}

async function resultOf(provider) {
  scene.state.body.setState({ $data: provider });
  const deactivate = provider.activate();
  await until(() => ["Done", "Error"].includes(provider.state.data?.state));
  deactivate();
  const result = provider.state.data;
  if (result.state === "Error") throw new Error((result.error ?? result.errors[0]).message);
  return result;
}

// Grafana passes over names that it does not know, without a word.
function checkNames(panel) {
  for (const { id } of panel.transformations ?? []) data.standardTransformersRegistry.get(id);
  const overrides = panel.fieldConfig.overrides.flatMap((override) => override.properties);
  const settings = [...Object.entries(panel.fieldConfig.defaults), ...overrides.map(({ id, value }) => [id, value])];
  for (const [id, value] of [...settings, ["unit", panel.options?.yAxis?.unit ?? "none"]]) {
    if (!id.startsWith("custom")) fieldOptions.get(id);
    if (id === "unit" && !data.getValueFormatterIndex()[value]) throw new Error(`Grafana has no unit ${value}`);
  }
}

function cell(field, row) {
  const value = field.values[row] ?? null;
  const links = field.getLinks({ valueRowIndex: row }).map((link) => link.href);
  return { value, text: data.formattedValueToString(field.display(value)), links };
}

// Each field with its cells: all of a table's or a time line's, and else the last.
async function showPanel(panel) {
  checkNames(panel);
  const $data = new scenes.SceneQueryRunner({ datasource: panel.datasource, queries: panel.targets, maxDataPoints: 500 });
  const result = await resultOf(new scenes.SceneDataTransformer({ $data, transformations: panel.transformations ?? [] }));
  const styling = { fieldConfigRegistry: fieldOptions, replaceVariables: interpolate, theme, timeZone: "utc" };
  const filled = result.series.filter((frame) => frame.length);
  const frames = data.applyFieldOverrides({ ...styling, data: filled, fieldConfig: panel.fieldConfig });
  const fields = frames.flatMap((frame) =>
    frame.fields
      .filter((field) => panel.type === "table" || field.type !== data.FieldType.time)
      .map((field) => {
        const rows = [...Array(frame.length).keys()].slice(["table", "state-timeline"].includes(panel.type) ? 0 : -1);
        const name = data.getFieldDisplayName(field, frame, frames);
        return { name, is_mapped: !!field.config.mappings?.length, cells: rows.map((row) => cell(field, row)) };
      }),
  );
  const { reduceOptions } = panel.options ?? {};
  const figures = reduceOptions
    ? data.getFieldDisplayValues({ ...styling, data: frames, fieldConfig: panel.fieldConfig, reduceOptions })
    : [];
  return { fields, frames: frames.length, figures: figures.map(({ display }) => data.formattedValueToString(display)) };
}

async function annotations() {
  const events = [];
  for (const json of board.annotations.list) {
    const annotation = source.annotations.prepareAnnotation(structuredClone(json));
    const queries = [source.annotations.prepareQuery?.(annotation) ?? annotation.target];
    const { series } = await resultOf(new scenes.SceneQueryRunner({ datasource: json.datasource, queries, maxDataPoints: 500 }));
    events.push(...(await rxjs.firstValueFrom(source.annotations.processEvents(annotation, series))));
  }
  return events.map(({ title, text, tags }) => ({ title, text, tags }));
}

-- A pandoc filter that makes a manual page out of sections of docs/. It runs in the checkout's root.
--
-- A paragraph that is only a link into docs/ stands for the text that it links to, up to the next
-- heading. A link without an anchor stands for the text below the title.

local PAGE_OF = {
  ['adapters.md'] = 'libibverbs-rs(7)',
  ['compatibility.md'] = 'libibverbs-rs(7)',
  ['direct.md'] = 'ibvrs-shm(7)',
  ['ibvrs.md'] = 'ibvrs(1)',
  ['ipoib.md'] = 'ipoibctl(1)',
  ['rdmacm.md'] = 'librdmacm-rs(7)',
  ['rsockets.md'] = 'librdmacm-rs(7)',
  ['shm0.md'] = 'ibvrs-shm(7)',
}

local function section(name, anchor)
  local file = assert(io.open('docs/' .. name))
  local text, found = file:read('a'), nil
  file:close()
  for _, block in ipairs(pandoc.read(text, 'gfm').blocks) do
    if block.t == 'Header' then
      if found then break end
      if anchor == '' or block.identifier == anchor then found = pandoc.List() end
    elseif found then
      found:insert(block)
    end
  end
  return found or error(('docs/%s has no heading #%s'):format(name, anchor))
end

local function include(paragraph)
  local link = paragraph.content[1]
  if #paragraph.content == 1 and link.t == 'Link' then
    return section(link.target:match('^%.%./docs/([^#]+)#?(.*)$'))
  end
end

-- A reader cannot follow a link, and so is told the page or the file that it leads to.
local function reference(link, this_page)
  local file = link.target:match('^[^#]*')
  local place = PAGE_OF[file] or file
  if file == '' or place == this_page then return link.content end
  return link.content .. { pandoc.Space(), pandoc.Str('(see ' .. place .. ')') }
end

-- Cells that hold sentences do not fit side by side in a terminal. Each row becomes an entry under
-- its first cell, and each cell says which column it is from. Variables need no such labels.
local function entries(grid)
  grid = pandoc.utils.to_simple_table(grid)
  local labelled = pandoc.utils.stringify(grid.headers[1]) ~= 'variable'
  local function text(row, column)
    local label = pandoc.utils.blocks_to_inlines(grid.headers[column])
    local cell = pandoc.utils.blocks_to_inlines(row[column])
    if not labelled or #label == 0 or #cell == 0 then return cell end
    return pandoc.List({ pandoc.Emph(label), pandoc.Str(':'), pandoc.Space() }) .. cell
  end
  local list = pandoc.List()
  for _, row in ipairs(grid.rows) do
    local lines = pandoc.List()
    for column = 2, #row do
      -- pandoc's own line break would end the indentation.
      if column > 2 then lines:insert(pandoc.RawInline('man', '\n.br\n')) end
      lines:extend(text(row, column))
    end
    list:insert({ text(row, 1), { { pandoc.Para(lines) } } })
  end
  return pandoc.DefinitionList(list)
end

-- pandoc 2 asks for a typewriter font, which a terminal lacks, so literals are bold.
local function literal(code)
  return pandoc.Strong(code.text)
end

-- Nor does it keep groff from curling the quotes in an example.
local function example(block)
  local escapes = { ['\\'] = '\\e', ['-'] = '\\-', ["'"] = '\\(aq', ['`'] = '\\(ga' }
  local lines = block.text:gsub('.', escapes):gsub('[^\n]+', '\\&%0')
  return pandoc.RawBlock('man', '.IP\n.EX\n' .. lines .. '\n.EE')
end

local function superscript(html)
  return html.text == '<sup>' and pandoc.Str('^') or nil
end

function Pandoc(page)
  local this_page = ('%s(%s)'):format(page.meta.title, page.meta.section)
  -- Names in code must not be hyphenated, and long ones would stretch justified lines.
  page.meta.adjusting = 'l'
  return page:walk({ Para = include }):walk({
    Code = literal,
    CodeBlock = example,
    Link = function(link) return reference(link, this_page) end,
    RawInline = superscript,
    Table = entries,
  })
end

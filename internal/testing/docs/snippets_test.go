package docs

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// A snippet may import these packages and whatever they import. A fragment may
// name them without an import.
var importable = []string{
	"./admin/...", "./cluster", "./feed", "./host/...", "./kv/...", "./multishard", "./router", "./shard/...", "./snapshotstream", "./statedb/...", "./transport/...",
	"bytes", "cmp", "context", "encoding/json", "errors", "flag", "fmt", "io", "log", "log/slog", "maps", "math/rand/v2",
	"net", "net/http", "os", "os/signal", "path/filepath", "slices", "strings", "sync/atomic", "syscall", "testing", "testing/synctest", "time",
	"go.opentelemetry.io/otel/metric", "go.opentelemetry.io/otel/trace",
}

var (
	hiddenDeclaration = regexp.MustCompile(`^<!-- ((?:var|func|type) .*) -->$`)
	quotation         = regexp.MustCompile(`^<!-- from (\S+\.go) -->$`)
	packageClause     = regexp.MustCompile(`(?m)^package \w+$`)
)

// A compiler type-checks snippets against the export data of the real packages.
type compiler struct {
	files    *token.FileSet
	importer types.Importer
	imports  string // a declaration that imports all that is importable
}

func newCompiler(t *testing.T) *compiler {
	list := exec.CommandContext(t.Context(), "go", "list", "-export", "-deps", "-json=ImportPath,Export,DepOnly,Dir,GoFiles")
	list.Args, list.Dir, list.Stderr = append(list.Args, importable...), root, os.Stderr
	out, err := list.Output()
	check(t, err)

	c, exports := &compiler{files: token.NewFileSet()}, map[string]string{}
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var p struct {
			ImportPath, Export, Dir string
			DepOnly                 bool
			GoFiles                 []string
		}
		check(t, decoder.Decode(&p))
		exports[p.ImportPath] = p.Export
		if !p.DepOnly {
			c.imports += fmt.Sprintf("import %q\n", p.ImportPath)
		}
		if strings.HasPrefix(p.ImportPath, module) {
			// go test reuses a result until a file that the test itself looked at changes.
			for _, name := range p.GoFiles {
				_, err := os.Stat(filepath.Join(p.Dir, name))
				check(t, err)
			}
		}
	}
	c.importer = importer.ForCompiler(c.files, "gc", func(path string) (io.ReadCloser, error) {
		if exports[path] == "" {
			return nil, errors.New("add it to importable, in snippets_test.go")
		}
		return os.Open(exports[path])
	})
	return c
}

// compile returns the errors in a page's Go blocks. The blocks that have a package
// clause are the files of one program. The others, the fragments, form a second package.
func (c *compiler) compile(p page) (problems []error) {
	parse := func(before string, line int, text, after string) (*ast.File, error) {
		source := fmt.Sprintf("%s\n//line /%s:%d\n%s\n%s", before, p.path, line, text, after)
		return parser.ParseFile(c.files, p.path, source, parser.SkipObjectResolution)
	}
	var program, fragments []*ast.File
	addFragment := func(line int, text string) {
		header := "package fragments\n" + c.imports
		file, err := parse(header, line, text, "")
		if err != nil { // then it must be statements
			file, err = parse(header+"func _() error {", line, text, "return nil }")
		}
		fragments, problems = append(fragments, file), append(problems, err)
	}

	addFragment(1, "var ctx context.Context; var t *testing.T")
	for i, line := range p.prose {
		if m := hiddenDeclaration.FindStringSubmatch(line); m != nil {
			addFragment(i+1, m[1])
		}
	}
	for _, b := range p.blocks {
		switch quoted := quotation.FindStringSubmatch(p.prose[max(b.line-3, 0)]); {
		case quoted != nil: // its own module compiles it
			if source, err := os.ReadFile(filepath.Join(root, quoted[1])); err != nil || !strings.Contains(string(source), b.text) {
				problems = append(problems, errors.Join(err, fmt.Errorf("%s:%d: this is not in %s", p.path, b.line, quoted[1])))
			}
		case b.language != "go" && b.language != "golang":
			if b.language == "" && strings.Contains(b.text, " := ") {
				problems = append(problems, fmt.Errorf("%s:%d: this looks like Go, but its fence does not say so", p.path, b.line))
			}
		case packageClause.MatchString(b.text):
			file, err := parse("", b.line, b.text, "")
			program, problems = append(program, file), append(problems, err)
		default:
			addFragment(b.line, b.text)
		}
	}
	if errors.Join(problems...) != nil {
		return problems
	}
	problems = c.typeErrors(program)
	for _, err := range c.typeErrors(fragments) {
		if !strings.Contains(err.Error(), " and not used") { // a fragment may end before it uses a result
			problems = append(problems, err)
		}
	}
	return problems
}

func (c *compiler) typeErrors(files []*ast.File) (problems []error) {
	config := types.Config{Importer: c.importer, Error: func(err error) { problems = append(problems, err) }}
	_, _ = config.Check("snippets", c.files, files, nil) // its error is the first of problems
	return problems
}

func TestGoSnippetsCompile(t *testing.T) {
	c := newCompiler(t)
	for _, p := range readPages(t) {
		if err := errors.Join(c.compile(p)...); err != nil {
			t.Errorf("%v\n(A line such as <!-- var h *host.Host --> declares a name for the fragments of its page.)", err)
		}
	}

	t.Run("mistakes are found", func(t *testing.T) {
		for text, want := range map[string]string{
			"```go\nh, err := host.Opn(host.Config{})\n```":            "page.md:2: undefined: host.Opn",
			"```go\nh.Close()\n```":                                    "undefined: h",
			"<!-- var h *host.Host -->\n```go\nh.Close(ctx)\n```":      "page.md:3: too many arguments",
			"```go\nfunc f() int { return shard.ID(1) }\n```":          "cannot use",
			"```go\nif {\n```":                                         "missing condition",
			"```go\npackage main\nimport \"os\"\nfunc main() {}\n```":  "not used",
			"```go\npackage main\nfunc main() { fmt.Println(1) }\n```": "undefined: fmt",
			"<!-- from host/doc.go -->\n```go\nn := 1\n```":            "is not in host/doc.go",
			"```\nn := 1\n```":                                         "looks like Go",
		} {
			if err := errors.Join(c.compile(parsePage("page.md", text))...); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%q gave %v, want %q", text, err, want)
			}
		}
	})
}

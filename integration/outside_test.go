package integration

import (
	"debug/buildinfo"
	"io/fs"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const outsideModulePath = "github.com/rafthost/raft-host"

// A workshop is a directory and an environment in which to run commands.
type workshop struct {
	t   *testing.T
	dir string
	env []string
}

func (w workshop) run(name string, args ...string) string {
	w.t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(w.t.Context(), name, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = w.dir, w.env, &stderr
	out, err := cmd.Output()
	if err != nil {
		w.t.Fatalf("%v: %v\n%s", cmd, err, &stderr)
	}
	return strings.TrimSpace(string(out))
}

func (w workshop) copy(from, to string) {
	w.t.Helper()
	data, err := os.ReadFile(filepath.Join("..", from))
	if to = filepath.Join(w.dir, to); err == nil {
		err = os.MkdirAll(filepath.Dir(to), 0o755)
	}
	if err == nil {
		err = os.WriteFile(to, data, 0o644)
	}
	if err != nil {
		w.t.Fatal(err)
	}
}

func localURL(path string) string {
	return (&url.URL{Scheme: "file", Path: "/" + strings.TrimPrefix(filepath.ToSlash(path), "/")}).String()
}

// release commits the source as it is now, changed or not, to a new repository.
func (w workshop) release(tag string) {
	err := fs.WalkDir(os.DirFS(".."), ".", func(path string, d fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case d.IsDir() && path != "." && strings.HasPrefix(d.Name(), "."):
			return fs.SkipDir
		case d.Type().IsRegular() && slices.Contains([]string{".go", ".s", ".mod", ".sum"}, filepath.Ext(path)):
			w.copy(path, path)
		}
		return nil
	})
	if err != nil {
		w.t.Fatal(err)
	}
	w.run("git", "init")
	w.run("git", "add", ".")
	w.run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Release")
	w.run("git", "tag", tag)
}

func TestOutsideModuleGetsTheProjectAndRunsALightCounter(t *testing.T) {
	if testing.Short() {
		t.Skip("it compiles the project's dependencies again")
	}
	t.Parallel()
	// A git hook's variables would turn these commands on the real repository.
	env := slices.DeleteFunc(os.Environ(), func(pair string) bool { return strings.HasPrefix(pair, "GIT_") })
	env = append(env, "GIT_CONFIG_GLOBAL="+os.DevNull, "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file")
	origin := workshop{t, t.TempDir(), env}
	origin.release("v0.1.0")

	// Building this test has put the dependencies in the module cache, which serves
	// as the only proxy. The made-up release goes to a cache of its own.
	here := workshop{t, ".", env}
	app := workshop{t, t.TempDir(), append(slices.Clone(env),
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url."+localURL(origin.dir)+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+outsideModulePath,
		"GOPROXY="+localURL(filepath.Join(here.run("go", "env", "GOMODCACHE"), "cache", "download")),
		"GONOPROXY="+outsideModulePath, "GOSUMDB=off", "GOVCS=*:git", "GOMODCACHE="+t.TempDir(),
		"GOFLAGS="+os.Getenv("GOFLAGS")+" -modcacherw -buildvcs=false", "GOWORK=off", "GOTOOLCHAIN=local",
	)}
	goTool := filepath.Join(here.run("go", "env", "GOROOT"), "bin", "go")
	app.copy("examples/counter/main.go", "main.go")
	app.copy("go.sum", "go.sum")
	app.run(goTool, "mod", "init", "example.com/counter")
	app.run(goTool, "mod", "edit", "-require="+outsideModulePath+"@v0.1.0")
	binary := filepath.Join(app.dir, "counter.exe")
	app.run(goTool, "build", "-mod=mod", "-ldflags=-w", "-o", binary)

	if got, want := app.run(binary), "wrote 1\nwrote 2\nwrote 3\nread 3"; got != want {
		t.Errorf("the counter printed %q, want %q", got, want)
	}
	info, err := buildinfo.ReadFile(binary)
	if err != nil {
		t.Fatal(err)
	}
	var linked []string
	for _, dep := range info.Deps {
		linked = append(linked, dep.Path)
		for _, heavy := range []string{"github.com/cockroachdb/pebble", "connectrpc.com/", "go.opentelemetry.io/otel/sdk", "go.opentelemetry.io/otel/exporters"} {
			if strings.HasPrefix(dep.Path, heavy) {
				t.Errorf("the counter links %s", dep.Path)
			}
		}
	}
	if !slices.Contains(linked, outsideModulePath) || !slices.Contains(linked, "github.com/quic-go/quic-go") {
		t.Errorf("the counter links only %v", linked)
	}
}

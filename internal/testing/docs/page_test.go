package docs

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const (
	root   = "../../.."
	module = "github.com/rafthost/raft-host"
)

// A page is a Markdown file, split into prose and fenced blocks.
type page struct {
	path   string   // from the root, with slashes
	prose  []string // one string for each line of the file, empty within a block
	blocks []block
}

type block struct {
	language string
	line     int // of the first line of text, counted from 1
	text     string
}

func parsePage(path, text string) page {
	p, open := page{path: path}, false
	for i, line := range strings.Split(strings.ReplaceAll(text, "\r\n", "\n"), "\n") {
		language, fence := strings.CutPrefix(strings.TrimSpace(line), "```")
		switch {
		case fence && !open:
			p.blocks = append(p.blocks, block{language: strings.ToLower(strings.TrimSpace(language)), line: i + 2})
		case !fence && open:
			p.blocks[len(p.blocks)-1].text += line + "\n"
		}
		if fence || open {
			line = ""
		}
		open = open != fence
		p.prose = append(p.prose, line)
	}
	return p
}

// repositoryFiles lists the files of the checkout, without hidden folders and installed tools.
func repositoryFiles(t *testing.T) (paths []string) {
	check(t, fs.WalkDir(os.DirFS(root), ".", func(path string, d fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case !d.IsDir():
			paths = append(paths, path)
		case path == "bin" || path != "." && strings.HasPrefix(d.Name(), "."):
			return fs.SkipDir
		}
		return nil
	}))
	return paths
}

// readPages returns every Markdown file of the checkout, by path.
func readPages(t *testing.T) map[string]page {
	pages := map[string]page{}
	for _, path := range repositoryFiles(t) {
		if strings.HasSuffix(path, ".md") {
			text, err := os.ReadFile(filepath.Join(root, path))
			check(t, err)
			pages[path] = parsePage(path, string(text))
		}
	}
	if len(pages["README.md"].blocks) == 0 {
		t.Fatal("found no README.md with a fenced block")
	}
	return pages
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

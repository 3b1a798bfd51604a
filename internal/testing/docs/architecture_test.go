package docs

import (
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestArchitectureListsEveryPackage(t *testing.T) {
	listed, inTable := map[string]bool{}, false
	for _, line := range readPages(t)["docs/architecture.md"].prose {
		if strings.HasPrefix(line, "## ") {
			inTable = line == "## Packages"
		} else if cells := strings.Split(line, "|"); inTable && len(cells) > 2 {
			for _, span := range codeSpan.FindAllString(cells[1], -1) {
				listed[strings.Trim(span, "`")] = true
			}
		}
	}
	packages := map[string]bool{}
	for _, file := range repositoryFiles(t) {
		if strings.HasSuffix(file, ".go") && !strings.Contains(file, "/testdata/") {
			packages[path.Dir(file)] = true
		}
	}
	for name := range packages {
		if !listed[name] {
			t.Errorf("docs/architecture.md does not list %s under Packages", name)
		}
	}
	for name := range listed {
		if !packages[name] {
			t.Errorf("docs/architecture.md lists %s, which is not a package", name)
		}
	}
}

var sourceFile = regexp.MustCompile("`([\\w/-]+\\.(?:go|proto))`")

// A page may name a source file by the end of its path, such as raft/log.go.
func TestNamedSourceFilesExist(t *testing.T) {
	files, pages := repositoryFiles(t), readPages(t)
	delete(pages, "docs/tutorial.md") // it names the reader's own files
	for _, p := range pages {
		for i, line := range p.prose {
			for _, m := range sourceFile.FindAllStringSubmatch(line, -1) {
				if !slices.ContainsFunc(files, func(file string) bool { return strings.HasSuffix("/"+file, "/"+m[1]) }) {
					t.Errorf("%s:%d: there is no file %s", p.path, i+1, m[1])
				}
			}
		}
	}
}

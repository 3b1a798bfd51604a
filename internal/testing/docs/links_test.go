package docs

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var (
	link        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	codeSpan    = regexp.MustCompile("`[^`]*`")
	heading     = regexp.MustCompile(`^#+ +(.*)`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

// anchors returns the anchors that GitHub makes of the page's headings.
func (p page) anchors() map[string]bool {
	anchors := map[string]bool{}
	for _, line := range p.prose {
		if m := heading.FindStringSubmatch(line); m != nil {
			name := strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(m[1]), ""), " ", "-")
			unique := name
			for n := 1; anchors[unique]; n++ {
				unique = fmt.Sprint(name, "-", n)
			}
			anchors[unique] = true
		}
	}
	return anchors
}

func (p page) brokenLinks(pages map[string]page) (problems []string) {
	for i, line := range p.prose {
		for _, m := range link.FindAllStringSubmatch(codeSpan.ReplaceAllString(line, ""), -1) {
			if strings.Contains(m[1], "://") {
				continue
			}
			file, anchor, _ := strings.Cut(m[1], "#")
			target := p.path
			if file != "" {
				target = path.Join(path.Dir(p.path), file)
			}
			if _, err := os.Stat(filepath.Join(root, target)); err != nil {
				problems = append(problems, fmt.Sprintf("%s:%d: there is no file %s", p.path, i+1, target))
			} else if anchor != "" && !pages[target].anchors()[anchor] {
				problems = append(problems, fmt.Sprintf("%s:%d: %s has no heading #%s", p.path, i+1, target, anchor))
			}
		}
	}
	return problems
}

func TestLinksLeadSomewhere(t *testing.T) {
	pages := readPages(t)
	for _, p := range pages {
		for _, problem := range p.brokenLinks(pages) {
			t.Error(problem)
		}
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	for target, want := range map[string]int{"#one-two": 0, "#one-two-1": 0, "go.mod": 0, "#one-two-2": 1, "#code": 1, "missing.md": 1} {
		p := parsePage("README.md", "# One, `two`\n## One two\n```sh\n# code\n```\n[text]("+target+")")
		if got := p.brokenLinks(map[string]page{p.path: p}); len(got) != want {
			t.Errorf("a link to %s gave %q", target, got)
		}
	}
}

package cmdline

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// EnvPrefix begins the name of every flag's variable.
const EnvPrefix = "RAFT_HOST_"

// commandLineOnly is the annotation of a flag that the environment does not set.
const commandLineOnly = "command line only"

// EnvName returns the name of a flag's variable.
func EnvName(flag string) string {
	return EnvPrefix + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// NotFromEnvironment keeps a variable that is meant for another command from setting these flags.
func NotFromEnvironment(cmd *cobra.Command, flags ...string) {
	for _, name := range flags {
		cmd.Flag(name).Annotations = map[string][]string{commandLineOnly: {name}}
	}
}

// ApplyEnvironment fills the flags that the command line left out from their variables.
func ApplyEnvironment(cmd *cobra.Command) error {
	flags := cmd.Flags()
	var unset []string
	flags.VisitAll(func(f *pflag.Flag) {
		if !f.Changed && len(f.Annotations[cobra.FlagSetByCobraAnnotation])+len(f.Annotations[commandLineOnly]) == 0 {
			unset = append(unset, f.Name)
		}
	})
	for _, name := range unset {
		if value := os.Getenv(EnvName(name)); value != "" {
			if err := flags.Set(name, value); err != nil {
				return fmt.Errorf("%s: %w", EnvName(name), err)
			}
		}
	}
	return nil
}

description: The Yocto SDK that is installed in $POKY_SDK
env_script: ${POKY_SDK}/environment-setup-*
